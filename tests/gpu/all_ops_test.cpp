// Faults that any op could have. Each op must give the bits that it gives in a plain call.
#include <algorithm>
#include <functional>

#include "ops/core/op.hpp"
#include "tests/gpu/harness.hpp"

namespace fusejit::test {
namespace {

constexpr std::int64_t width = 4096;
constexpr std::size_t row_bytes = 2 * width;
constexpr std::size_t library_bytes = 32 << 20;

/// bf16 tensors of [rows, width]. `in` serves for every input; `extra` for a second output or a
/// state.
struct Call {
  const Engine& engine;
  Stream stream;
  Tensor out, extra;
  ConstTensor in, weight;
  const struct Room& room;
};

/// The scan's checkpoints, which are zeros, the delta rule's beta, and a workspace.
struct Room {
  explicit Room(std::int64_t rows)
      : zeros(static_cast<std::size_t>(rows) * 512),
        bytes(static_cast<std::size_t>(rows) * 6 * row_bytes + library_bytes),
        scratch(bytes) {
    zeros.clear();
    upload(beta.as(), DType::bf16, std::vector{0.5});
  }

  DeviceMemory zeros, beta{2};
  std::size_t bytes;
  DeviceMemory scratch;
};

/// The start of each row, as [channels, length] or as [channels].
template <class Void>
BasicTensor<Void> as_sequences(const BasicTensor<Void>& rows, std::int64_t channels = 128,
                               std::int64_t length = 32) {
  return {rows.data, rows.dtype, {rows.shape[0], channels, length}, {rows.strides[0], length, 1}};
}

template <class Void>
BasicTensor<Void> as_steps(const BasicTensor<Void>& rows, std::int64_t channels) {
  return {rows.data, rows.dtype, {rows.shape[0], channels}, rows.strides};
}

ConstTensor as_matrix(const ConstTensor& weight, std::int64_t rows, std::int64_t columns) {
  return {weight.data, weight.dtype, {rows, columns}};
}

/// With one state, the order of the sum over states cannot depend on the batch.
SelectiveScanInputs scan_inputs(const Call& c) {
  const ConstTensor u = as_sequences(c.in), b = as_sequences(c.in, 1);
  return {u, u, as_matrix(c.weight, 128, 1), b, b};
}

ConstTensor as_tables(const ConstTensor& rows) {
  return {rows.data, rows.dtype, {1, 32, rows.shape[0], 64}, {0, 64, rows.strides[0], 1}};
}

template <class Void>
BasicTensor<Void> as_batch(const BasicTensor<Void>& rows) {
  return {rows.data, rows.dtype, {1, rows.shape[0], width}, {0, rows.strides[0], 1}};
}

template <class Void>
BasicTensor<Void> as_heads(const BasicTensor<Void>& rows) {
  return {rows.data, rows.dtype, {rows.shape[0], 16, 4, 64}, {rows.strides[0], 256, 64, 1}};
}

/// 64 steps of one head, whose dt is so small that no A overflows.
template <class Void>
BasicTensor<Void> as_chunk(const BasicTensor<Void>& rows) {
  return {rows.data, rows.dtype, {rows.shape[0], 64, 1, 64}, {rows.strides[0], 64, 0, 1}};
}
constexpr SsdOptions small_steps{.dt_softplus = true, .dt_max = 0.1f};

SsdInputs ssd_inputs(const Call& c) {
  const ConstTensor x = as_chunk(c.in);
  return {x, as_sequences(c.in, 64, 1), {c.weight.data, c.weight.dtype, {1}}, x, x};
}

GatedDeltaInputs delta_inputs(const Call& c) {
  const ConstTensor x = as_chunk(c.in);
  return {x, x, x, {}, {c.room.beta.as(), DType::bf16, {x.shape[0], 64, 1}, {0, 0, 0}}};
}

/// Of many rows: the first, the middle one and the last.
template <class Void>
BasicTensor<Void> few_of(const BasicTensor<Void>& rows) {
  if (rows.shape[0] <= 3) return rows;
  return {rows.data, rows.dtype, {3, width}, {rows.shape[0] / 2 * rows.strides[0], 1}};
}

/// One for each setting of dependent launch.
const Communicator& alone(const Engine& with) {
  static std::map<bool, Communicator> made;
  const auto echo = [](const std::string& mine) { return std::vector{mine}; };
  return made
      .try_emplace(with.config().dependent_launch, with, 0, 1, echo,
                   CommunicatorOptions{.dtypes = {DType::bf16}, .nccl = false})
      .first->second;
}

void for_each_op(const std::function<void(void (*)(const Call&))>& visit) {
  const std::map<std::string_view, void (*)(const Call&)> calls{
      {"rms_norm", [](const Call& c) { rms_norm(c.engine, c.stream, c.out, c.in, c.weight); }},
      {"rms_norm_backward",
       [](const Call& c) {
         rms_norm_backward(c.engine, c.stream, c.out, std::nullopt, c.in, c.in, c.weight, {});
       }},
      {"fused_add_rms_norm",
       [](const Call& c) {
         fused_add_rms_norm(c.engine, c.stream, c.out, c.extra, c.in, c.in, c.weight);
       }},
      {"fused_add_rms_norm_backward",
       [](const Call& c) {
         fused_add_rms_norm_backward(c.engine, c.stream, c.extra, c.out, std::nullopt, c.in, c.in,
                                     c.in, c.weight, {});
       }},
      {"rms_norm_split_rope",
       [](const Call& c) {
         rms_norm_split_rope(c.engine, c.stream, as_batch(c.out), as_batch(c.in), as_tables(c.in),
                             as_tables(c.in), c.weight);
       }},
      {"act_and_mul", [](const Call& c) { act_and_mul(c.engine, c.stream, c.out, c.in, c.in); }},
      {"act_and_mul_backward",
       [](const Call& c) {
         act_and_mul_backward(c.engine, c.stream, c.out, c.extra, c.in, c.in, c.in);
       }},
      {"causal_conv1d",
       [](const Call& c) {
         causal_conv1d(c.engine, c.stream, {as_sequences(c.out)},
                       {as_sequences(c.in), as_matrix(c.weight, 128, 4)});
       }},
      {"causal_conv1d_backward",
       [](const Call& c) {
         causal_conv1d_backward(c.engine, c.stream, {as_sequences(c.out)}, as_sequences(c.in),
                                std::nullopt, {as_sequences(c.in), as_matrix(c.weight, 128, 4)}, {},
                                {Activation::silu});
       }},
      {"causal_conv1d_update",
       [](const Call& c) {
         causal_conv1d_update(c.engine, c.stream, as_sequences(c.out),
                              as_sequences(c.extra, 128, 4),
                              {as_sequences(c.in), as_matrix(c.weight, 128, 4)});
       }},
      {"selective_scan",
       [](const Call& c) {
         selective_scan(c.engine, c.stream, {as_sequences(c.out)}, scan_inputs(c), {true, true});
       }},
      {"selective_scan_backward",
       [](const Call& c) {
         const SelectiveScanInputs inputs = scan_inputs(c);
         selective_scan_backward(
             c.engine, c.stream, {as_sequences(c.out), as_sequences(c.extra)}, inputs.u,
             std::nullopt, inputs,
             {c.room.zeros.as(), DType::fp32, selective_scan_checkpoints(inputs)},
             {c.room.scratch.as(), c.room.bytes}, {true, true});
       }},
      {"selective_state_update",
       [](const Call& c) {
         selective_state_update(
             c.engine, c.stream, c.out, as_sequences(c.extra, width, 1),
             {c.in, c.in, as_matrix(c.weight, width, 1), as_steps(c.in, 1), as_steps(c.in, 1)},
             {true, true});
       }},
      {"ssd",
       [](const Call& c) {
         ssd(c.engine, c.stream, {as_chunk(c.out)}, ssd_inputs(c),
             {c.room.scratch.as(), c.room.bytes}, small_steps);
       }},
      {"ssd_backward",
       [](const Call& c) {
         ssd_backward(c.engine, c.stream, {.dx = as_chunk(c.extra), .dB = as_chunk(c.out)},
                      as_chunk(c.in), std::nullopt, ssd_inputs(c),
                      {c.room.scratch.as(), c.room.bytes}, small_steps);
       }},
      {"gated_delta",
       [](const Call& c) {
         gated_delta(c.engine, c.stream, {as_chunk(c.out)}, delta_inputs(c), {},
                     {c.room.scratch.as(), c.room.bytes}, {.l2_norm = true});
       }},
      {"gated_delta_backward",
       [](const Call& c) {
         const std::size_t bytes = gated_delta_backward_workspace(delta_inputs(c));
         const Tensor dv{c.room.scratch.as() + bytes, DType::bf16, as_chunk(c.out).shape};
         gated_delta_backward(c.engine, c.stream, {as_chunk(c.extra), as_chunk(c.out), dv},
                              as_chunk(c.in), std::nullopt, delta_inputs(c), {},
                              {c.room.scratch.as(), bytes}, {.l2_norm = true});
       }},
      {"gated_delta_update",
       [](const Call& c) {
         const Tensor state{c.extra.data,
                            DType::bf16,
                            {c.extra.shape[0], 1, 64, 64},
                            {c.extra.strides[0], 0, 64, 1}};
         gated_delta_update(c.engine, c.stream, as_chunk(c.out), state, delta_inputs(c), {},
                            {.l2_norm = true});
       }},
      {"decode_attention",
       [](const Call& c) {
         const DecodeAttentionInputs inputs{as_heads(c.in), as_heads(c.in), as_heads(c.in)};
         decode_attention(c.engine, c.stream, as_heads(c.out), inputs, 0.125f,
                          {c.room.scratch.as(), c.room.bytes});
       }},
      {"linear",
       [](const Call& c) {
         const LinearInputs inputs{as_steps(c.in, 1), as_matrix(c.weight, width, 1), {}, c.in};
         linear(c.engine, c.stream, c.out, inputs, {c.room.scratch.as(), c.room.bytes});
       }},
      {"linear_allreduce",
       [](const Call& c) {
         // Its output is contiguous, so another op takes that to `out`.
         const Tensor sum{c.room.scratch.as() + library_bytes, DType::bf16, c.out.shape};
         linear_allreduce(alone(c.engine), c.stream, sum,
                          {as_steps(c.in, 1), as_matrix(c.weight, width, 1)},
                          {c.room.scratch.as(), library_bytes});
         act_and_mul(c.engine, c.stream, c.out, sum, sum);
       }},
  };
  for (const Op* op : all_ops()) {
    INFO(std::string(op->name));
    visit(calls.at(op->name));
  }
  const std::map<std::string_view, void (*)(const Call&)> generated{
      {"layer_norm",
       [](const Call& c) { layer_norm(c.engine, c.stream, c.out, {c.in, c.weight, c.weight}); }},
      {"layer_norm_backward",
       [](const Call& c) {
         layer_norm_backward(c.engine, c.stream, {c.out}, c.in, {c.in, c.weight}, {});
       }},
      {"rope",
       [](const Call& c) {
         const ConstTensor table{c.weight.data, DType::bf16, {width / 2}};
         rope(c.engine, c.stream, c.out, c.in, table, table);
       }},
      {"a fused product",
       [](const Call& c) {
         static const Fused product =
             fuse([](const Expr& x, const Weight& w) { return x + linear(amax(x), w); });
         product(c.engine, c.stream, {few_of(c.out)}, {few_of(c.in), as_matrix(c.weight, width, 1)},
                 {}, {c.room.scratch.as(), c.room.bytes});
       }},
  };
  for (const auto& [name, call] : generated) {
    INFO(std::string(name));
    visit(call);
  }
}

Tensor rows_at(void* data, std::int64_t count = 1, std::int64_t stride = width) {
  return {data, DType::bf16, {count, width}, {stride, 1}};
}

ConstTensor weight_at(const void* data) { return {data, DType::bf16, {width}}; }

void check_far_rows(std::int64_t rows, std::int64_t stride) {
  const auto bytes = static_cast<std::size_t>(2 * (rows - 1) * stride) + row_bytes;
  const DeviceMemory in(bytes), out(bytes), extra(bytes), near(2 * row_bytes), weight(row_bytes);
  const std::array checked{std::int64_t{0}, rows / 2, rows - 1};
  upload(weight.as(), DType::bf16, random_values(width, 1));
  for (const std::int64_t row : checked) {
    upload(in.as<short>() + row * stride, DType::bf16,
           random_values(width, static_cast<unsigned>(row)));
  }
  const Room room(rows);
  for_each_op([&](auto call) {
    extra.clear();
    call({engine(), nullptr, rows_at(out.as(), rows, stride), rows_at(extra.as(), rows, stride),
          rows_at(in.as(), rows, stride), weight_at(weight.as()), room});
    for (const std::int64_t row : checked) {
      near.clear();
      call({engine(), nullptr, rows_at(near.as()), rows_at(near.as() + row_bytes),
            rows_at(in.as<short>() + row * stride), weight_at(weight.as()), room});
      CHECK(download(out.as<short>() + row * stride, DType::bf16, width) ==
            download(near.as(), DType::bf16, width));
    }
  });
}

}  // namespace

TEST_CASE("every op reaches offsets beyond 2^31" * doctest::test_suite("large")) {
  check_far_rows(524289, width);
  check_far_rows(3, (1 << 30) + 8);
  check_far_rows(2, (std::int64_t{1} << 31) + 8);
}

TEST_CASE("every op waits for a producer that writes late" * doctest::test_suite("large")) {
  constexpr std::size_t rounds = 10'000;
  const Kernel producer = engine().kernel(late_producer, "produce", {{"N", width}});
  const SideStream side;
  const Room room(1);
  for_each_op([&](auto call) {
    const auto outputs = [&](bool dependent) {
      const Engine with(
          {.cache_size = 0, .nvrtc = engine().config().nvrtc, .dependent_launch = dependent});
      const DeviceMemory x(row_bytes), weight(row_bytes), extra(row_bytes), out(row_bytes * rounds);
      extra.clear();
      for (std::size_t round = 0; round < rounds; ++round) {
        producer.launch({.block = 256, .stream = side.stream}, x.as(), weight.as(),
                        static_cast<int>(round), 30'000);
        call({with, side.stream, rows_at(out.as() + round * row_bytes), rows_at(extra.as()),
              rows_at(x.as()), weight_at(weight.as()), room});
      }
      return out.read<char>();
    };
    const std::vector<char> serial = outputs(false);
    CHECK(std::ranges::count(std::span(serial).last(row_bytes), '\xff') < width);
    CHECK(outputs(true) == serial);
  });
}

}  // namespace fusejit::test
