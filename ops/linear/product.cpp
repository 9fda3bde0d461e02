#include "ops/linear/product.hpp"

#include "ops/core/rows.hpp"
#include "support/log.hpp"

namespace fusejit {
namespace {

/// Only cuBLASLt's best kernels add before they round, and they need aligned tensors. Even those
/// round first where the residual is `out`, since they then add to it in memory.
bool rounds_once(const MatrixProduct& product) {
  if (product.out.dtype == DType::fp32 || (product.bias == nullptr && !product.residual))
    return true;
  if (product.residual && product.residual->data == product.out.data) return false;
  auto bits = std::bit_cast<std::int64_t>(product.bias);
  for (const Matrix& matrix :
       {product.out, product.x, product.weight, product.residual.value_or(product.out)}) {
    const std::int64_t line = matrix.by_row ? matrix.columns : matrix.rows;
    bits |= std::bit_cast<std::int64_t>(matrix.data) | (matrix.spacing | line)
                                                           << size_shift(matrix.dtype);
  }
  return bits % 16 == 0;
}

}  // namespace

ProductTiling ProductTiling::of(ProductKind kind, DType dtype) {
  // With equal warps and depths, a sum's terms meet in one order, whatever the rows and columns.
  static constexpr std::array<ProductTiling, 5> for_16_bits{{{8, 16, 8, 4, 2},
                                                             {8, 24, 8, 4, 2},
                                                             {16, 16, 8, 4, 2},
                                                             {16, 24, 8, 4, 2},
                                                             {16, 16, 8, 1, 2, false}}};
  static constexpr std::array<ProductTiling, 5> for_fp32{{{4, 8, 16, 4, 1},
                                                          {4, 8, 8, 4, 2},
                                                          {16, 8, 16, 1, 1},
                                                          {16, 32, 8, 2, 1},
                                                          {4, 16, 8, 1, 2, false}}};
  return (dtype == DType::fp32 ? for_fp32 : for_16_bits)[static_cast<std::size_t>(kind)];
}

Params ProductTiling::constants() const {
  return {{"rows", rows},   {"columns", columns}, {"warps", warps},
          {"depth", depth}, {"aligned", aligned}, {"resident_blocks", resident_blocks}};
}

ProductCall::ProductCall(const char* op, const Tensor& output, const LinearInputs& inputs)
    : op(op),
      x(op, "x", inputs.x),
      weight(op, "weight", inputs.weight),
      bias(op, "bias", inputs.bias),
      residual(op, "residual", inputs.residual),
      out(op, "out", output),
      rows(count_rows(op, x.shape())),
      in_features(x.shape().back()),
      out_features(weight.shape()[0]),
      device(Operand::common_device(x, weight, bias, residual, out)) {
  expect_rank(op, "weight", weight.shape(), 2, 2, "[out_features, in_features]");
  weight.expect_like(x.dtype(), {out_features, in_features});
  bias.expect_like(x.dtype(), {out_features});
  Dims shape = x.shape();
  shape[shape.size() - 1] = out_features;
  for (const Operand* operand : {&residual, &out}) operand->expect_like(x.dtype(), shape);
  expect_separate({&out}, {&x, &weight, &bias});
  out.expect_writable_over(residual);
}

void ProductCall::expect_room(const Workspace& workspace, std::size_t bytes) const {
  const Operand room(op, workspace, bytes);
  for (const Operand* operand : {&x, &weight, &bias, &residual, &out})
    room.expect_apart_from(*operand);
}

ProductKind ProductCall::kind(bool wide) const {
  using enum ProductKind;
  const int piece = 16 >> size_shift(x.dtype());
  if (in_features % piece != 0 || !x.has_aligned_rows(piece) || !weight.has_aligned_rows(piece))
    return strided;
  if (rows <= ProductTiling::of(short_wide, x.dtype()).rows)
    return wide ? short_wide : short_narrow;
  return wide ? tall_wide : tall_narrow;
}

LinearArgs ProductCall::arguments(std::int64_t tile_columns) const {
  const auto line = [](const Operand& operand) -> LinearArgs::Line {
    if (operand.empty()) return {};
    return {const_cast<void*>(operand.data()), operand.last_stride()};
  };
  return {line(out),
          line(x),
          line(residual),
          line(bias),
          line(weight),
          weight.stride(0),
          static_cast<int>(in_features),
          static_cast<int>(out_features),
          static_cast<int>(tile_columns),
          divisor(divide_up(out_features, tile_columns)),
          map_rows(out, x, residual.present() ? residual : out)};
}

bool ProductCall::multiply_by_library(const OpLauncher& launcher,
                                      const std::optional<MatrixProduct>& product,
                                      void* workspace) const {
  if (in_features == 0) return false;
  const Cublas* cublas = Cublas::get(launcher.scope(), launcher.config().cublaslt);
  if (cublas == nullptr) return false;
  if (product && cublas->multiply(launcher.stream(), *product, workspace)) return true;
  static constinit std::atomic_flag warned;
  if (!warned.test_and_set()) {
    log::warn(
        "{}: a product of {} rows is slow because cuBLASLt cannot take the tensors' layouts; make "
        "them contiguous, with rows that start on 16 bytes. This is said only once",
        op, rows);
  }
  return false;
}

std::optional<MatrixProduct> as_matrix_product(const ConstTensor& out, const LinearInputs& inputs,
                                               bool allow_tf32) {
  const auto result = Matrix::of(out), x = Matrix::of(inputs.x), weight = Matrix::of(inputs.weight);
  if (!result || !result->by_row || !x || !weight) return std::nullopt;
  MatrixProduct product{.out = *result, .x = *x, .weight = *weight, .allow_tf32 = allow_tf32};
  for (const auto* addend : {&inputs.bias, &inputs.residual}) {
    if (!*addend) continue;
    const auto matrix = Matrix::of(**addend);
    if (!matrix || !matrix->by_row) return std::nullopt;
    if (addend == &inputs.bias) product.bias = matrix->data;
    if (addend == &inputs.residual) product.residual = matrix;
  }
  if (!rounds_once(product)) return std::nullopt;
  return product;
}

}  // namespace fusejit
