/// What linear and linear_allreduce share: their checks, and the host's side of product.cuh.
#pragma once

#include "fusejit/linear.hpp"
#include "libraries/cublas.hpp"
#include "ops/core/launch.hpp"
#include "ops/core/view.hpp"
#include "templates/linear/linear_args.h"

namespace fusejit {

/// The most rows for which the weights' bandwidth is the limit, and our own kernels run.
inline constexpr int few_rows = 16;

/// Short tiles are for the fewest rows. In a wave of wide ones, the GPU takes more outputs at once.
enum class ProductKind : std::uint8_t { short_narrow, short_wide, tall_narrow, tall_wide, strided };

/// The constants that product.cuh reads from a Spec.
struct ProductTiling {
  static ProductTiling of(ProductKind kind, DType dtype);

  Params constants() const;
  int threads() const { return 32 * warps; }

  /// How many times `blocks` at once must run, to cover this many outputs.
  std::int64_t waves(std::int64_t outputs, std::int64_t blocks) const {
    return divide_up(outputs, blocks * columns);
  }

  /// The tiles' width that makes the last wave as full as the others. A few blocks on their own
  /// would leave most of the bandwidth idle.
  std::int64_t even_columns(std::int64_t outputs, std::int64_t blocks) const {
    return std::max<std::int64_t>(divide_up(outputs, blocks * waves(outputs, blocks)), 4);
  }

  int rows, columns, warps, depth, resident_blocks;
  bool aligned = true;
};

/// The checked tensors of a call.
struct ProductCall {
  ProductCall(const char* op, const Tensor& out, const LinearInputs& inputs);

  /// Throws unless the workspace has `bytes` and overlaps no tensor.
  void expect_room(const Workspace& workspace, std::size_t bytes) const;

  ProductKind kind(bool wide) const;
  LinearArgs arguments(std::int64_t tile_columns) const;

  /// Runs the product by cuBLASLt, or else warns once and returns false.
  bool multiply_by_library(const OpLauncher& launcher, const std::optional<MatrixProduct>& product,
                           void* workspace) const;

  const char* op;
  Operand x, weight, bias, residual, out;
  std::int64_t rows, in_features, out_features;
  int device;
};

/// Their Op::prepare.
inline void open_cublas(const DeviceScope& scope, const Config& config) {
  Cublas::get(scope, config.cublaslt);
}

/// The whole of a call without an activation, if cuBLASLt takes every tensor's layout and would
/// round only once.
std::optional<MatrixProduct> as_matrix_product(const ConstTensor& out, const LinearInputs& inputs,
                                               bool allow_tf32);

}  // namespace fusejit
