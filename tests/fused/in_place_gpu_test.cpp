// Generated kernels that write over an input give the same bits as those that do not.
#include "tests/gpu/harness.hpp"

namespace fusejit::test::in_place {

TEST_CASE("the generated ops work in place") {
  for (const int width : {6, 128, 4098, 16384, 300000}) {
    CAPTURE(width);
    const int rows = width < 10000 ? 600 : 5;
    Array x(DType::bf16, {rows, width}), apart(DType::bf16, {rows, width});
    Array weight(DType::bf16, {width}), dweight(DType::bf16, {width});
    Array angle(DType::bf16, {width / 2}), dlosses(DType::fp32, {rows, 1});
    for (Array* each : {&weight, &angle, &dlosses}) each->fill(random_values(each->size(), 1));
    const DeviceMemory zeros(rows * sizeof(int)), room(std::size_t{1} << 26);
    CUDA(cudaMemset(zeros.as(), 0, rows * sizeof(int)));
    const ConstTensor labels{zeros.as(), DType::int32, {rows, 1}};
    const Tensor in = x.tensor();
    std::vector<std::function<void(const Tensor&)>> calls{
        [&](const Tensor& out) { layer_norm(engine(), nullptr, out, {in, weight.tensor()}); },
        [&](const Tensor& out) {
          layer_norm_backward(engine(), nullptr, {out, dweight.tensor()}, in, {in, weight.tensor()},
                              {room.as(), std::size_t{1} << 26});
        },
        [&](const Tensor& out) {
          cross_entropy_backward(engine(), nullptr, out, dlosses.tensor(), in, labels);
        },
        [&](const Tensor& out) { softmax(engine(), nullptr, out, in); },
    };
    for (const bool interleaved : {false, true}) {
      if (width % 16 != 0) continue;
      calls.emplace_back([&, interleaved](const Tensor& out) {
        rope(engine(), nullptr, out, in, angle.tensor(), angle.tensor(), {interleaved});
      });
    }
    x.fill(random_values(x.size(), 2));
    for (const auto& call : calls) {
      call(apart.tensor());
      call(in);
      CHECK(x.values() == apart.values());
    }
  }
}

TEST_CASE("layer_norm updates its residual in place") {
  for (const int width : {6, 768, 4098, 16384, 300000}) {
    CAPTURE(width);
    const Dims shape{width < 10000 ? 600 : 5, width};
    Array x(DType::bf16, shape), residual(DType::bf16, shape);
    const Array out(DType::bf16, shape), sum(DType::bf16, shape);
    x.fill(random_values(x.size(), 1));
    residual.fill(random_values(x.size(), 2));
    const LayerNormInputs inputs{.x = x.tensor(), .residual = residual.tensor()};
    layer_norm(engine(), nullptr, out.tensor(), inputs, sum.tensor());
    layer_norm(engine(), nullptr, x.tensor(), inputs, residual.tensor());
    CHECK(x.values() == out.values());
    CHECK(residual.values() == sum.values());
  }
}

}  // namespace fusejit::test::in_place
