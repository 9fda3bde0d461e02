/// Large matrix products, by cuBLASLt.
#pragma once

#include <optional>

#include "libraries/cublas_api.hpp"
#include "libraries/optional_library.hpp"
#include "runtime/device_scope.hpp"
#include "support/file.hpp"

namespace fusejit {

/// A tensor as a matrix of [its leading dimensions, its last], which is contiguous along one.
struct Matrix {
  /// Null if its strides do not allow that.
  static std::optional<Matrix> of(const ConstTensor& tensor);

  const void* data;
  DType dtype;
  std::int64_t rows, columns;
  std::int64_t spacing;  ///< Between rows, or else between columns.
  bool by_row;
};

/// out = x weight^T + bias + residual. `out` and the residual are by row, and `out` has the bias's
/// and the residual's type. If there is neither, it may be fp32.
struct MatrixProduct {
  Matrix out, x, weight;
  const void* bias = nullptr;
  std::optional<Matrix> residual = {};
  bool allow_tf32 = false;
};

/// cuBLASLt in one context.
class Cublas {
 public:
  static constexpr std::size_t workspace_bytes = 32 << 20;

  /// The versions that suit a driver.
  static OptionalLibrary library(int driver_version);

  /// Opens the library and makes the handle on first need. If there is no library it warns, once,
  /// and returns null.
  static const Cublas* get(const DeviceScope& scope, const fs::path& setting);

  /// False if it has no kernel for the product. Sums are in fp32 and in a fixed order.
  bool multiply(Stream stream, const MatrixProduct& product, void* workspace) const;

 private:
  struct Api;

  Cublas(const Api& api, const Driver& driver);

  const Api& api_;
  cublas::Handle handle_ = nullptr;
};

}  // namespace fusejit
