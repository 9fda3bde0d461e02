// The host's side of the fused add, RoPE and gate ops, against the stand-in driver.
#include <cmath>

#include "tests/ops/fake_tensors.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test::transformer_ops_tests {
namespace {

using stand_in::last_launch;
constexpr auto none = std::nullopt;

struct Ops {
  Scratch scratch;
  Engine engine{scratch.config()};
};

}  // namespace

TEST_CASE_FIXTURE(Ops, "what a short run records serves any batch and stride and alignment") {
  const auto run = [](const Engine& with_engine, std::int64_t rows, int shift, int device) {
    const auto tensor = [&](std::uintptr_t buffer, std::int64_t width = 256) {
      return with(at(buffer, {2, rows, width}, {rows * (width + shift), width + shift, 1}, shift),
                  DType::bf16, device);
    };
    const Tensor weight = at(9, {256}), table = at(8, {1, 2, rows, 64}, {0, 64, 128, 1}, shift);
    const Workspace room{at(7, {}).data, fused_add_rms_norm_backward_workspace(tensor(1))};
    fused_add_rms_norm(with_engine, nullptr, tensor(1), tensor(2), tensor(1), tensor(2), weight,
                       {.alpha = 0.5f, .round_sum = true});
    fused_add_rms_norm_backward(with_engine, nullptr, tensor(1), none, at(6, {256}), tensor(2),
                                rows > 1 ? std::optional(tensor(3)) : none, tensor(4), weight,
                                room);
    rms_norm_split_rope(with_engine, nullptr, with(tensor(1), DType::fp8_e4m3, device), tensor(2),
                        table, table, weight);
    const ActAndMulOptions gelu{Activation::gelu_tanh};
    if (rows == 1) {
      act_and_mul_packed(with_engine, nullptr, tensor(1), tensor(2, 512), gelu);
      act_and_mul_packed_backward(with_engine, nullptr, tensor(1, 512), tensor(2), tensor(3, 512));
    } else {
      act_and_mul(with_engine, nullptr, tensor(1), tensor(2), tensor(3), gelu);
      act_and_mul_backward(with_engine, nullptr, tensor(1), tensor(2), tensor(3), tensor(4),
                           tensor(5));
    }
  };
  Config config = scratch.config();
  config.record = scratch / "used.json";
  run(Engine(config), 1, 0, 0);
  const Manifest recorded = Manifest::from_file(config.record);
  CHECK_EQ(recorded.size(), 5);
  CHECK_HAS(recorded.to_json(), R"("activation": "gelu_tanh")");
  REQUIRE(warm(engine, recorded, {.archs = {"80,90"}}).failures.empty());

  config.record.clear();
  config.compile = CompileMode::off;
  const Engine frozen(config);
  for (const int device : {0, 2}) {
    for (const std::int64_t rows : {1, 17, 70000}) {
      for (const int shift : {0, 1, 4}) CHECK_NOTHROW(run(frozen, rows, shift, device));
    }
  }
}

TEST_CASE_FIXTURE(Ops, "the norms' gradients keep within the shared memory of sm_86") {
  for (const int width : {16384, 32768}) {
    const Tensor x = with(at(1, {4, width}), DType::bf16, 2);
    const int before = stand_in::launches();
    fused_add_rms_norm_backward(engine, nullptr, x, none, none, x, x, x, none, {});
    REQUIRE_GT(stand_in::launches(), before);
    CHECK_LE(last_launch().shared_bytes, 98 << 10);
  }
}

TEST_CASE_FIXTURE(Ops, "fused_add_rms_norm names the argument that is wrong") {
  const Tensor x = at(1, {4, 64}), residual = at(2, {4, 64}), out = at(3, {4, 64});
  const auto call = [&](const Tensor& y, const Tensor& sum, const Tensor& addend, float alpha = 1) {
    fused_add_rms_norm(engine, nullptr, y, sum, x, addend, none, {.alpha = alpha});
  };
  call(residual, x, residual);
  CHECK_ERROR(call(x, x, residual), invalid_argument, "out overlaps residual_out");
  CHECK_ERROR(call(out, at(2, {4, 64}, {}, 64), residual), invalid_argument,
              "residual_out overlaps residual");
  CHECK_ERROR(call(out, x, at(2, {1, 64})), invalid_argument, "residual has shape [1, 64]");
  CHECK_ERROR(call(out, with(residual, DType::fp16), with(residual, DType::fp16)), invalid_argument,
              "residual is fp16");
  CHECK_ERROR(call(out, x, with(residual, DType::fp32)), invalid_argument, "residual_out is bf16");
  CHECK_ERROR(call(out, x, residual, NAN), invalid_argument, "alpha is nan");
  CHECK_ERROR(
      fused_add_rms_norm_backward(engine, nullptr, out, out, none, x, none, residual, none, {}),
      invalid_argument, "dx overlaps dresidual");
}

TEST_CASE_FIXTURE(Ops, "rms_norm_split_rope names the argument that is wrong") {
  const Tensor x = at(1, {2, 3, 64}), table = at(2, {2, 4, 3, 8});
  const auto call = [&](const Tensor& out, const Tensor& cos, const Tensor& sin) {
    rms_norm_split_rope(engine, nullptr, out, x, cos, sin, none);
  };
  for (const Dims& shape : {Dims{3, 4, 3, 8}, Dims{2, 4, 2, 8}, Dims{2, 4, 3, 16}, Dims{3, 32}})
    CHECK_ERROR(call(x, at(2, shape), at(2, shape)), invalid_argument, "cos has shape");
  CHECK_ERROR(call(x, table, at(2, {1, 4, 3, 8})), invalid_argument, "sin has shape");
  CHECK_ERROR(call(x, with(table, DType::fp8_e4m3), table), invalid_argument, "cos is fp8_e4m3");
  CHECK_ERROR(call(with(x, DType::fp8_e4m3), table, table), invalid_argument, "out overlaps x");
  CHECK_ERROR(call(with(at(3, x.shape), DType::fp16), table, table), invalid_argument,
              "out is fp16");
  CHECK_ERROR(call(at(2, x.shape), table, table), invalid_argument, "out overlaps cos");
  CHECK_ERROR(Manifest().add_op("rms_norm_split_rope hidden=12 heads=4 dtype=bf16"),
              invalid_argument, "4 heads of an even size");
}

TEST_CASE_FIXTURE(Ops, "act_and_mul spreads a lone row and names the argument that is wrong") {
  act_and_mul_packed(engine, nullptr, at(1, {14336}), at(2, {2 * 14336}));
  CHECK_GT(last_launch().grid[0], 4);
  CHECK_EQ(last_launch().argument<void*>(2), at(2, {}, {}, 14336).data);

  const Tensor x = at(1, {4, 64}), half = at(2, {4, 32});
  CHECK_ERROR(act_and_mul_packed(engine, nullptr, half, at(1, {4, 65})), invalid_argument,
              "2 * width");
  CHECK_ERROR(act_and_mul_packed(engine, nullptr, at(1, {4, 32}), x), invalid_argument,
              "out overlaps a");
  CHECK_ERROR(act_and_mul_packed_backward(engine, nullptr, half, half, x), invalid_argument,
              "da has shape [4, 32]");
  const auto into_half = [&](const Tensor& packed, std::int64_t offset) {
    act_and_mul_packed(engine, nullptr, at(1, {4, 32}, packed.strides, offset), packed);
  };
  for (const int offset : {0, 32}) CHECK_NOTHROW(into_half(at(1, {4, 64}, {64, 1}), offset));
  for (const int offset : {16, 64})
    CHECK_ERROR(into_half(at(1, {4, 64}, {64, 1}), offset), invalid_argument, "overlaps");
  // Each row's second half is the next one's first.
  CHECK_ERROR(into_half(at(1, {4, 64}, {32, 1}), 0), invalid_argument, "overlaps");
  CHECK_ERROR(act_and_mul_backward(engine, nullptr, x, x, x, x, x), invalid_argument,
              "da overlaps db");
  CHECK_ERROR(Manifest().add_op("act_and_mul width=8 dtype=bf16 activation=sliu"), invalid_argument,
              "did you mean 'silu'");
  CHECK_EQ(Manifest().add_op(R"(act_and_mul width=8 dtype=bf16 activation="relu",ReLU)").size(), 1);
}

}  // namespace fusejit::test::transformer_ops_tests
