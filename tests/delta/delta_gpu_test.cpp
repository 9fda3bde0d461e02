// test_gated_delta.py holds the kernels to fp64. Here are the C++ functions, and the code for
// sm_80.
#include "tests/gpu/recurrence.hpp"

namespace fusejit::test::delta_tests {
namespace {

/// Both outputs and all gradients, of the same values in any layout.
Results run(const Engine& forward, const Engine& backward, unsigned layout_seed) {
  constexpr std::int64_t length = Operands::length, heads = 4, size = 128;
  Operands all(layout_seed);
  const Dims keys{1, length, 2, size}, values{1, length, heads, size},
      state{Operands::sequences, heads, size, size};
  const GatedDeltaInputs in{all.input(DType::bf16, keys), all.input(DType::bf16, keys),
                            all.input(DType::bf16, values),
                            all.input(DType::fp32, {1, length, heads}, -0.02),
                            all.input(DType::fp16, {1, length, heads}, 0.1)};
  const ConstTensor first = all.input(DType::fp32, state);
  const GatedDeltaSequences packed{all.offsets(), first};
  const std::size_t bytes = gated_delta_workspace(in, packed),
                    backward_bytes = gated_delta_backward_workspace(in, packed);
  const DeviceMemory room(bytes), backward_room(backward_bytes);
  gated_delta(forward, nullptr, {all.like(in.v), all.like(first)}, in, packed, {room.as(), bytes},
              {.l2_norm = true});
  const GatedDeltaGradients gradients{all.like(in.q),  all.like(in.k),    all.like(in.v),
                                      all.like(*in.g), all.like(in.beta), all.like(first)};
  const Tensor dy = all.input(DType::bf16, values), dlast_state = all.input(DType::fp32, state);
  gated_delta_backward(backward, nullptr, gradients, dy, dlast_state, in, packed,
                       {backward_room.as(), backward_bytes}, {.l2_norm = true});
  return all.results();
}

}  // namespace

TEST_CASE("gated_delta and its backward pass give the same bits in any layout") {
  const Results plain = run(engine(), engine(), 0);
  for (unsigned seed = 1; seed < 4; ++seed) CHECK(run(engine(), engine(), seed) == plain);
}

TEST_CASE("gated_delta's code for sm_80 differs from this GPU's by no more than roundings") {
  const std::string params = " key_size=128 dtype=bf16";
  check_near(run(engine_as_sm_80("gated_delta" + params),
                 engine_as_sm_80("gated_delta_backward" + params), 0),
             run(engine(), engine(), 0), 1e-3);
}

}  // namespace fusejit::test::delta_tests
