// test_ssd.py holds the kernels to fp64. Here are the C++ functions, and the code for sm_80.
#include <cmath>
#include <deque>

#include "tests/gpu/harness.hpp"

namespace fusejit::test::ssd_tests {
namespace {

using Results = std::vector<std::vector<double>>;

/// Both outputs and all gradients, of the same values in any layout.
Results run(const Engine& forward, const Engine& backward, unsigned layout_seed) {
  constexpr std::int64_t length = 1500, heads = 4, head_size = 64, states = 128, sequences = 2;
  std::mt19937 random(layout_seed);
  std::deque<Array> inputs, outputs;
  const auto add = [&](std::deque<Array>& all, DType dtype, const Dims& shape) -> Array& {
    return all.emplace_back(dtype, shape,
                            layout_seed == 0 ? Layout() : random_layout(shape, random));
  };
  const auto input = [&](DType dtype, const Dims& shape, double mean = 0) {
    Array& array = add(inputs, dtype, shape);
    std::vector<double> values = random_values(array.size(), static_cast<unsigned>(inputs.size()));
    for (double& value : values) value = mean == 0 ? value : mean * std::exp(value);
    return array.fill(values).tensor();
  };
  const auto like = [&](const ConstTensor& model) {
    return add(outputs, model.dtype, model.shape).tensor();
  };

  const Dims x{1, length, heads, head_size}, bc{1, length, 2, states},
      state{sequences, heads, head_size, states};
  const DeviceMemory offsets(3 * sizeof(int));
  CUDA(cudaMemcpy(offsets.as(), std::array{0, 70, 1490}.data(), 3 * sizeof(int),
                  cudaMemcpyHostToDevice));
  const SsdInputs in{.x = input(DType::bf16, x),
                     .dt = input(DType::fp16, {1, length, heads}),
                     .A = input(DType::fp32, {heads}, -0.1),
                     .B = input(DType::bf16, bc),
                     .C = input(DType::bf16, bc),
                     .D = input(DType::fp32, {heads, head_size}),
                     .z = input(DType::bf16, x),
                     .dt_bias = input(DType::fp32, {heads}, -2),
                     .cu_seqlens = ConstTensor{offsets.as(), DType::int32, {3}},
                     .initial_state = input(DType::fp32, state)};
  const std::size_t bytes = ssd_workspace(in), backward_bytes = ssd_backward_workspace(in);
  const DeviceMemory room(bytes), backward_room(backward_bytes);
  ssd(forward, nullptr, {like(in.x), like(*in.initial_state)}, in, {room.as(), bytes}, {true});
  const SsdGradients gradients{like(in.x),  like(in.dt),       like(in.A),
                               like(in.B),  like(in.C),        like(*in.D),
                               like(*in.z), like(*in.dt_bias), like(*in.initial_state)};
  const Tensor dy = input(DType::bf16, x), dlast_state = input(DType::fp32, state);
  ssd_backward(backward, nullptr, gradients, dy, dlast_state, in,
               {backward_room.as(), backward_bytes}, {true});

  Results results;
  for (const Array& output : outputs) {
    CHECK(output.guards_intact());
    results.push_back(output.values());
  }
  return results;
}

}  // namespace

TEST_CASE("ssd and its backward pass give the same bits in any layout") {
  const Results plain = run(engine(), engine(), 0);
  for (unsigned seed = 1; seed < 4; ++seed) CHECK(run(engine(), engine(), seed) == plain);
}

TEST_CASE("ssd's code for sm_80 differs from this GPU's by no more than roundings") {
  const std::string params = " head_size=64 state_size=128 dtype=bf16 z=true";
  const Results own = run(engine(), engine(), 0),
                portable = run(engine_as_sm_80("ssd" + params),
                               engine_as_sm_80("ssd_backward" + params), 0);
  for (std::size_t result = 0; result < own.size(); ++result) {
    double difference = 0, size = 0;
    for (std::size_t i = 0; i < own[result].size(); ++i) {
      difference += std::pow(portable[result][i] - own[result][i], 2);
      size += std::pow(own[result][i], 2);
    }
    CHECK_LT(std::sqrt(difference / size), 1e-3);
  }
}

}  // namespace fusejit::test::ssd_tests
