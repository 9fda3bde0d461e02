#include "tests/gpu/arrays.hpp"

namespace fusejit::test::causal_conv1d_tests {
namespace {

constexpr auto none = std::nullopt;
constexpr CausalConv1dOptions with_silu{Activation::silu};

struct Case {
  std::size_t batch, channels, length, width = 4;
  DType dtype = DType::bf16;
  bool channel_last = false;
  bool seq_idx = false;  ///< Otherwise there are states.
  unsigned layouts = 0;
};

void check_against_fp64(const Case& c, const Arrays& t, const std::vector<int>& ids) {
  const std::size_t history = c.width - 1, rows = c.batch * c.channels;
  const Values x = t["x"], weight = t["weight"], bias = t["bias"], dy = t["dy"];
  const Values zeros(rows * history);
  const Values initial = c.seq_idx ? zeros : t["initial"], dfinal = c.seq_idx ? zeros : t["dfinal"];
  Exact out(x.size()), dx, dweight(weight.size()), dbias(bias.size()), final, dinitial;
  for (std::size_t row = 0; row < rows; ++row) {
    const std::size_t channel = row % c.channels;
    Exact samples, dsamples(c.length);
    for (std::size_t i = 0; i < history; ++i) samples.emplace_back(initial[row * history + i]);
    for (std::size_t i = 0; i < c.length; ++i) samples.emplace_back(x[row * c.length + i]);
    for (std::size_t i = 0; i < history; ++i) dsamples.emplace_back(dfinal[row * history + i]);
    for (std::size_t step = 0; step < c.length; ++step) {
      const int* id = &ids[row / c.channels * c.length + step];
      const auto counts = [&](std::size_t k) {
        return step + k < history ? !c.seq_idx : *(id - (history - k)) == *id;
      };
      if (*id < 0) continue;
      Bounded sum = bias[channel];
      for (std::size_t k = 0; k < c.width; ++k)
        sum += counts(k) ? samples[step + k] * weight[channel * c.width + k] : 0;
      out[row * c.length + step] = silu_of(sum);
      const Bounded g = silu_slope(sum) * dy[row * c.length + step];
      dbias[channel] += g;
      for (std::size_t k = 0; k < c.width; ++k) {
        if (!counts(k)) continue;
        dweight[channel * c.width + k] += g * samples[step + k];
        dsamples[step + k] += g * weight[channel * c.width + k];
      }
    }
    for (std::size_t i = 0; i < samples.size(); ++i) {
      (i < history ? dinitial : dx).push_back(dsamples[i]);
      if (i >= c.length) final.emplace_back(samples[i].value, 0);
    }
  }
  check(t, "out", out);
  check(t, "dx", dx);
  check(t, "dweight", dweight);
  check(t, "dbias", dbias);
  if (c.seq_idx) return;
  check(t, "final", final);
  check(t, "dinitial", dinitial);
}

void run(const Case& c, const Engine& forward = engine(), const Engine& backward = engine()) {
  INFO(c.batch, "x", c.channels, "x", c.length, ", width ", c.width, ", layouts ", c.layouts);
  Arrays t(c.layouts);
  if (c.channel_last) t.prefer_channel_last();
  const Dims shape{c.batch, c.channels, c.length}, states{c.batch, c.channels, c.width - 1};
  CausalConv1dInputs inputs{t.input("x", c.dtype, shape),
                            t.input("weight", c.dtype, {c.channels, c.width}),
                            t.input("bias", c.dtype, {c.channels})};
  CausalConv1dOutputs outputs{t.output("out", c.dtype, shape)};
  CausalConv1dGradients gradients{t.gradient("x"), t.gradient("weight"), t.gradient("bias")};
  std::optional<ConstTensor> dfinal;
  std::vector<int> ids(c.batch * c.length);
  if (c.seq_idx) {
    for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int>(i * i / 37 % 5) - 1;
    inputs.seq_idx = t.indices(ids, {c.batch, c.length});
  } else {
    inputs.initial_states = t.input("initial", c.dtype, states);
    outputs.final_states = t.output("final", c.dtype, states);
    gradients.dinitial_states = t.gradient("initial");
    dfinal = t.input("dfinal", c.dtype, states);
  }
  causal_conv1d(forward, nullptr, outputs, inputs, with_silu);
  causal_conv1d_backward(backward, nullptr, gradients, t.input("dy", c.dtype, shape), dfinal,
                         inputs, t.workspace(causal_conv1d_backward_workspace(inputs)), with_silu);
  check_against_fp64(c, t, ids);
}

void run_update(std::size_t length, std::size_t size, bool ring, unsigned layouts,
                const Engine& with = engine()) {
  INFO("length ", length, ", state ", size, ", ring ", ring, ", layouts ", layouts);
  constexpr std::size_t channels = 70, width = 4;
  const std::vector<int> slots{2, -1, 0, 4}, seen{0, 1, 1001, 5};
  Arrays t(layouts);
  const Tensor state = t.input("state", DType::fp16, {4, channels, size});
  const Tensor in_place = t.input("x", DType::fp16, {4, channels, length});
  const CausalConv1dUpdateInputs inputs{in_place, t.input("weight", DType::fp32, {channels, width}),
                                        none, ring ? std::optional(t.indices(seen, {4})) : none,
                                        t.indices(slots, {4})};
  const Values x = t["x"], weight = t["weight"];
  Values held = t["state"];
  causal_conv1d_update(with, nullptr, in_place, state, inputs);

  Exact out(x.size());
  for (const std::size_t row : {0U, 2U}) {
    for (std::size_t channel = 0; channel < channels; ++channel) {
      const std::span own(&held[(static_cast<std::size_t>(slots[row]) * channels + channel) * size],
                          size);
      const auto turn = [&](std::size_t by) {
        std::ranges::rotate(own, own.begin() + static_cast<std::ptrdiff_t>(by % size));
      };
      const auto head = static_cast<std::size_t>(seen[row]);
      if (ring) turn(head);
      for (std::size_t step = 0; step < length; ++step) {
        const std::size_t at = (row * channels + channel) * length + step;
        for (std::size_t k = 0; k < width; ++k)
          out[at] +=
              weight[channel * width + k] * (k + 1 < width ? own[size + 1 + k - width] : x[at]);
        own[0] = x[at];
        turn(1);
      }
      if (ring) turn(size - (head + length) % size);
    }
  }
  check(t, "x", out);
  t.check("state", held, Values(held.size()));
}

}  // namespace

TEST_CASE("causal_conv1d and its gradients match fp64 in any layout") {
  std::mt19937 random(1);
  for (unsigned seed = 1; seed <= 120; ++seed) {
    run({.batch = 1 + random() % 3,
         .channels = (1 + random() % 20) << random() % 4,
         .length = 1 + random() % (2U << random() % 7),
         .width = 2 + 3 * (seed % 3),
         .dtype = storage_types.at(seed % 3),
         .channel_last = random() % 2 == 0,
         .seq_idx = random() % 3 == 0,
         .layouts = seed});
  }
}

TEST_CASE("causal_conv1d takes seq_idx and empty tensors in both layouts") {
  for (const bool last : {false, true}) {
    for (const unsigned layouts : {0U, 1U, 2U})
      run({2, 64, 45, 4, DType::bf16, last, true, layouts});
    for (const Case& c : {Case{0, 8, 5}, Case{2, 0, 5}, Case{2, 8, 0}})
      run({c.batch, c.channels, c.length, 4, DType::bf16, last});
  }
}

// Here the tensors end where their allocations do, so compute-sanitizer sees any read past them.
TEST_CASE("causal_conv1d keeps within tensors of any length") {
  for (const std::size_t length : {1U, 2U, 3U, 1026U, 4099U}) {
    for (const bool last : {false, true}) {
      run({2, 12, length, 4, DType::bf16, last});
      const std::size_t count = 3 * 12 * length;
      const DeviceMemory x(2 * count), out(2 * count), dx(2 * count), weight(2 * 12 * 4);
      const auto at = [&](const DeviceMemory& memory) {
        return Tensor{
            memory.as(), DType::bf16, {3, 12, length}, last ? Dims{12 * length, 1, 12} : Dims{}};
      };
      upload(x.as(), DType::bf16, Values(count, 1));
      upload(weight.as(), DType::bf16, Values(12 * 4, 1));
      const CausalConv1dInputs inputs{at(x), {weight.as(), DType::bf16, {12, 4}}};
      causal_conv1d(engine(), nullptr, {at(out)}, inputs);
      causal_conv1d_backward(engine(), nullptr, {at(dx)}, at(x), none, inputs, {});
      CHECK_EQ(download(out.as(), DType::bf16, count).back(), std::min<std::size_t>(length, 4));
      CHECK_EQ(download(dx.as(), DType::bf16, count).back(), 1);
    }
  }
}

TEST_CASE("causal_conv1d_update matches fp64 and keeps to its slots") {
  unsigned layouts = 0;
  for (const std::size_t size : {3U, 4U, 8U, 16U, 21U}) {
    for (const bool ring : {false, true}) {
      run_update(1, size, ring, 0);
      for (const std::size_t length : {1U, 2U, 30U}) run_update(length, size, ring, ++layouts);
    }
  }
}

TEST_CASE("the convolutions match fp64 on the code for sm_80") {
  const std::string params = " width=4 dtype=bf16 activation=silu";
  const Engine forward = engine_as_sm_80("causal_conv1d" + params);
  const Engine backward = engine_as_sm_80("causal_conv1d_backward" + params);
  for (const bool last : {false, true}) run({2, 40, 77, 4, DType::bf16, last}, forward, backward);
  run_update(1, 4, false, 0,
             engine_as_sm_80("causal_conv1d_update width=4 dtype=fp16 weight_dtype=fp32"));
}

}  // namespace fusejit::test::causal_conv1d_tests
