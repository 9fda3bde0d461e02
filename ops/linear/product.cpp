#include "ops/linear/product.hpp"

#include "ops/core/rows.hpp"
#include "support/log.hpp"

namespace fusejit {
namespace {

/// Only cuBLASLt's best kernels add before they round, and they need aligned tensors. Even those
/// round first where the residual is `out`, since they then add to it in memory.
bool rounds_once(const MatrixProduct& product, bool has_bias) {
  if (product.out.dtype == DType::fp32 || (!has_bias && !product.residual)) return true;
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

ProductKind ProductCall::kind(bool wide) const {
  using enum ProductKind;
  const int piece = 16 >> size_shift(x.dtype());
  if ((in_features & (piece - 1)) != 0 || !x.has_aligned_rows(piece) ||
      !weight.has_aligned_rows(piece))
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

bool ProductCall::multiply_by_library(const Launcher& launcher,
                                      const std::optional<MatrixProduct>& product) const {
  if (in_features == 0) return false;
  const Cublas* cublas = Cublas::get(launcher.scope(), launcher.config().cublaslt);
  if (cublas == nullptr) return false;
  if (product && cublas->multiply(launcher.stream(), *product, call.workspace())) return true;
  static constinit std::atomic_flag warned;
  if (!warned.test_and_set()) {
    log::warn(
        "{}: a product of {} rows is slow because cuBLASLt cannot take the tensors' layouts; make "
        "them contiguous, with rows that start on 16 bytes. This is said only once",
        call.op().name, rows);
  }
  return false;
}

std::optional<MatrixProduct> ProductCall::bare_product(const ConstTensor& target) const {
  const auto result = Matrix::of(target), left = Matrix::of(x.tensor()),
             right = Matrix::of(weight.tensor());
  if (!result || !result->by_row || !left || !right) return std::nullopt;
  return MatrixProduct{
      .out = *result, .x = *left, .weight = *right, .allow_tf32 = call.flag("allow_tf32")};
}

std::optional<MatrixProduct> ProductCall::whole_product() const {
  std::optional<MatrixProduct> product = bare_product(out.tensor());
  for (const Operand* addend : {&bias, &residual}) {
    if (!addend->present()) continue;
    const auto matrix = Matrix::of(addend->tensor());
    if (!product || !matrix || !matrix->by_row) return std::nullopt;
    if (addend == &bias) product->bias = matrix->data;
    if (addend == &residual) product->residual = matrix;
  }
  return product && rounds_once(*product, bias.present()) ? product : std::nullopt;
}

}  // namespace fusejit
