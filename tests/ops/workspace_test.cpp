// The functions that size a workspace read no more of a tensor than their comments say.
#include "tests/ops/fake_tensors.hpp"

namespace fusejit::test::workspace_tests {

TEST_CASE("a workspace is sized from tensors that have only a shape") {
  for (const DType dtype : {DType::fp32, DType::fp16, DType::int32}) {
    const auto bare = [&](const Dims& shape) { return Tensor{nullptr, dtype, shape}; };
    const Tensor u = at(1, {2, 8, 64}), A = at(2, {8, 4}), B = at(3, {2, 4, 64});
    const SelectiveScanInputs real{u, u, A, B, B},
        shapes{bare(u.shape), {}, bare(A.shape), B, bare(B.shape)};
    CHECK(selective_scan_checkpoints(shapes) == selective_scan_checkpoints(real));
    CHECK_EQ(selective_scan_backward_workspace(shapes), selective_scan_backward_workspace(real));
    CHECK_EQ(selective_scan_workspace(shapes), selective_scan_workspace(real));
    CHECK_EQ(causal_conv1d_backward_workspace({bare(u.shape), bare(A.shape)}),
             causal_conv1d_backward_workspace({u, A}));

    const Tensor x = at(1, {32, 64}), weight = at(2, {7, 64}), bias = at(3, {7}),
                 out = at(4, {32, 7});
    CHECK_EQ(linear_allreduce_workspace({bare(x.shape), {}}),
             linear_allreduce_workspace({x, weight}));
    const std::size_t bytes = linear_workspace(out, {x, weight, bias});
    CHECK_EQ(linear_workspace(bare(out.shape), {x, weight, bare(bias.shape)}), bytes);
    CHECK_EQ(linear_workspace(out, {bare(x.shape), bare(weight.shape), bias}), bytes);
    CHECK_EQ(linear_workspace({}, {bare({16, 64}), {}}), 0);
  }
}

}  // namespace fusejit::test::workspace_tests
