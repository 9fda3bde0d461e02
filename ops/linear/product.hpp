/// What linear and linear_allreduce share: the host's side of product.cuh.
#pragma once

#include "fusejit/linear.hpp"
#include "libraries/cublas.hpp"
#include "ops/core/launcher.hpp"
#include "ops/core/view.hpp"
#include "templates/linear/linear_args.h"

namespace fusejit {

/// The most rows for which the weights' bandwidth is the limit, and our own kernels run.
inline constexpr int few_rows = 16;

/// The variants. Short tiles are for the fewest rows. In a wave of wide ones, the GPU takes more
/// outputs at once.
enum class ProductKind : std::uint8_t { short_narrow, short_wide, tall_narrow, tall_wide, strided };

/// The constants that product.cuh reads from a Spec.
struct ProductTiling {
  static ProductTiling of(ProductKind kind, DType dtype) {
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

  Params constants() const {
    return {{"rows", rows},   {"columns", columns}, {"warps", warps},
            {"depth", depth}, {"aligned", aligned}, {"resident_blocks", resident_blocks}};
  }

  int threads() const { return 32 * warps; }

  /// The tiles' width that makes the last wave as full as the others. A few blocks on their own
  /// would leave most of the bandwidth idle.
  std::int64_t even_columns(std::int64_t outputs, std::int64_t blocks) const {
    const std::int64_t waves = divide_up(outputs, blocks * columns);
    return std::max<std::int64_t>(divide_up(outputs, blocks * waves), 4);
  }

  int rows, columns, warps, depth, resident_blocks;
  bool aligned = true;
};

inline const std::string product_inputs = R"(
    x: dtype[..., in_features]
    weight: dtype[out_features, in_features]
    bias?: dtype[out_features])";

inline const Variable product_dtype{"dtype", "", "the type of all tensors: fp32, fp16 or bf16"};

/// A call's tensors and sizes, by name.
struct ProductCall {
  ProductKind kind(bool wide) const;
  LinearArgs arguments(std::int64_t tile_columns) const;

  /// x weight^T into `target`, if cuBLASLt takes every tensor's layout. With the bias and the
  /// residual, it must also round only once.
  std::optional<MatrixProduct> bare_product(const ConstTensor& target) const;
  std::optional<MatrixProduct> whole_product() const;

  /// Runs the product by cuBLASLt, or else warns once and returns false.
  bool multiply_by_library(const Launcher& launcher,
                           const std::optional<MatrixProduct>& product) const;

  const Call& call;
  Operand residual = std::nullopt;
  const Operand &x = call.tensor(0), &weight = call.tensor(1), &bias = call.tensor(2);
  const Operand& out = call["out"];
  std::int64_t rows = call.rows(), in_features = x.shape().back(), out_features = weight.shape()[0];
};

/// Their Op::wants_copy: a factor that cuBLASLt could not read where it lies.
inline bool is_unreadable_factor(const Call& call, const Operand& input) {
  return call.rows() > few_rows && (&input == &call.tensor(0) || &input == &call.tensor(1)) &&
         !input.empty() && !Matrix::of(input.tensor());
}

/// Their Op::prepare.
inline void open_cublas(const DeviceScope& scope, const Config& config) {
  Cublas::get(scope, config.cublaslt);
}

}  // namespace fusejit
