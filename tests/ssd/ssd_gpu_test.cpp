// test_ssd.py holds the kernels to fp64. Here are the C++ functions, and the code for sm_80.
#include "tests/gpu/recurrence.hpp"

namespace fusejit::test::ssd_tests {
namespace {

/// Both outputs and all gradients, of the same values in any layout.
Results run(const Engine& forward, const Engine& backward, unsigned layout_seed) {
  constexpr std::int64_t length = Operands::length, heads = 4, head_size = 64, states = 128;
  Operands all(layout_seed);
  const Dims x{1, length, heads, head_size}, bc{1, length, 2, states},
      state{Operands::sequences, heads, head_size, states};
  const SsdInputs in{.x = all.input(DType::bf16, x),
                     .dt = all.input(DType::fp16, {1, length, heads}),
                     .A = all.input(DType::fp32, {heads}, -0.1),
                     .B = all.input(DType::bf16, bc),
                     .C = all.input(DType::bf16, bc),
                     .D = all.input(DType::fp32, {heads, head_size}),
                     .z = all.input(DType::bf16, x),
                     .dt_bias = all.input(DType::fp32, {heads}, -2),
                     .cu_seqlens = all.offsets(),
                     .initial_state = all.input(DType::fp32, state)};
  const std::size_t bytes = ssd_workspace(in), backward_bytes = ssd_backward_workspace(in);
  const DeviceMemory room(bytes), backward_room(backward_bytes);
  ssd(forward, nullptr, {all.like(in.x), all.like(*in.initial_state)}, in, {room.as(), bytes},
      {true});
  const SsdGradients gradients{all.like(in.x),  all.like(in.dt),       all.like(in.A),
                               all.like(in.B),  all.like(in.C),        all.like(*in.D),
                               all.like(*in.z), all.like(*in.dt_bias), all.like(*in.initial_state)};
  const Tensor dy = all.input(DType::bf16, x), dlast_state = all.input(DType::fp32, state);
  ssd_backward(backward, nullptr, gradients, dy, dlast_state, in,
               {backward_room.as(), backward_bytes}, {true});
  return all.results();
}

}  // namespace

TEST_CASE("ssd and its backward pass give the same bits in any layout") {
  const Results plain = run(engine(), engine(), 0);
  for (unsigned seed = 1; seed < 4; ++seed) CHECK(run(engine(), engine(), seed) == plain);
}

TEST_CASE("ssd's code for sm_80 differs from this GPU's by no more than roundings") {
  const std::string params = " head_size=64 state_size=128 dtype=bf16 z=true";
  check_near(run(engine_as_sm_80("ssd" + params), engine_as_sm_80("ssd_backward" + params), 0),
             run(engine(), engine(), 0), 1e-3);
}

}  // namespace fusejit::test::ssd_tests
