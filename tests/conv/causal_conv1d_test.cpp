// The host's side of the convolution, against the stand-in driver.
#include "tests/ops/fake_tensors.hpp"

namespace fusejit::test::conv_tests {

TEST_CASE("the convolutions name the argument that is wrong") {
  constexpr auto none = std::nullopt;
  const Scratch scratch;
  const Engine engine(scratch.config());
  const Tensor x = at(1, {2, 8, 5}), weight = at(2, {8, 4}), out = at(3, x.shape);
  const Tensor states = at(4, {2, 8, 3}), ids = with(at(5, {2, 5}), DType::int32);
  CHECK_ERROR(causal_conv1d(engine, nullptr, {x}, {x, weight}), invalid_argument, "out overlaps x");
  CHECK_ERROR(causal_conv1d(engine, nullptr, {out, states}, {x, weight, none, none, states}),
              invalid_argument, "final_states overlaps initial_states");
  CHECK_ERROR(causal_conv1d(engine, nullptr, {out, states}, {x, weight, none, ids}),
              invalid_argument, "seq_idx and final_states cannot be used together");
  CHECK_ERROR(causal_conv1d(engine, nullptr, {out}, {x, weight, none, with(ids, DType::int64)}),
              invalid_argument, "seq_idx is int64; it must be int32");
  CHECK_ERROR(causal_conv1d(engine, nullptr, {out}, {x, at(2, {8, 260})}), invalid_argument,
              "width is 260");
  CHECK_ERROR(causal_conv1d_backward(engine, nullptr, {out, none, at(6, {8})}, x, none, {x, weight},
                                     {at(7, {}).data, 1 << 20}),
              invalid_argument, "dbias is given, but bias is not");
  CHECK_ERROR(
      causal_conv1d_backward(engine, nullptr, {out, at(6, {8, 4})}, x, none, {x, weight}, {}),
      invalid_argument, "the workspace is 0 bytes");
  CHECK_ERROR(causal_conv1d_update(engine, nullptr, out, at(4, {2, 8, 2}), {x, weight}),
              invalid_argument, "the state's length is 2");
  CHECK_ERROR(causal_conv1d_update(engine, nullptr, out, at(4, {3, 8, 4}), {x, weight}),
              invalid_argument, "3 slots for a batch of 2", "conv_state_indices");
  CHECK_ERROR(causal_conv1d_update(engine, nullptr, out, at(4, {2, 8, 4}, {0, 4, 1}), {x, weight}),
              invalid_argument, "conv_state", "its elements overlap");
  CHECK_ERROR(Manifest().add_op("causal_conv1d width=4 dtype=bf16 activation=gelu"),
              invalid_argument, "none", "silu");
}

TEST_CASE("an update of a ring takes the general kernel even for one sample") {
  constexpr auto none = std::nullopt;
  const Scratch scratch;
  const Engine engine(scratch.config());
  const auto compiles_after = [&](std::int64_t length, const std::optional<ConstTensor>& seen) {
    causal_conv1d_update(engine, nullptr, at(1, {2, 8, length}), at(2, {2, 8, 4}),
                         {at(3, {2, 8, length}), at(4, {8, 4}), none, seen});
    return engine.counters().compiles;
  };
  CHECK_EQ(compiles_after(2, none), 1);
  CHECK_EQ(compiles_after(1, with(at(5, {2}), DType::int32)), 1);
  CHECK_EQ(compiles_after(1, none), 2);  // The plain kernel, which ignores cache_seqlens.
}

}  // namespace fusejit::test::conv_tests
