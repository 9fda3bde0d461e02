#include "libraries/cublas.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <mutex>

#include "support/log.hpp"
#include "support/process.hpp"

namespace fusejit {

using namespace cublas;

std::optional<Matrix> Matrix::of(const ConstTensor& tensor) {
  const Dims &shape = tensor.shape, &strides = tensor.strides;
  const bool is_strided = strides.size() == shape.size();
  const std::int64_t columns = shape.back();
  std::int64_t rows = 1, row_stride = columns;
  for (std::size_t dim = shape.size() - 1; dim-- > 0; rows *= shape[dim]) {
    if (!is_strided || shape[dim] == 1) continue;
    if (rows == 1) row_stride = strides[dim];
    if (strides[dim] != rows * row_stride) return std::nullopt;
  }
  const std::int64_t column_stride = is_strided && columns > 1 ? strides.back() : 1;
  const auto fits = [](std::int64_t spacing, std::int64_t length) {
    return spacing >= length && spacing <= INT32_MAX;
  };
  if (rows > INT32_MAX) return std::nullopt;
  if (column_stride == 1 && fits(row_stride, columns))
    return Matrix{tensor.data, tensor.dtype, rows, columns, row_stride, true};
  if ((row_stride == 1 || rows == 1) && fits(column_stride, rows))
    return Matrix{tensor.data, tensor.dtype, rows, columns, column_stride, false};
  return std::nullopt;
}

OptionalLibrary Cublas::library(int driver_version) {
  std::vector<std::string> names{"libcublasLt.so.12"};
  if (driver_version >= 13000) names.insert(names.begin(), "libcublasLt.so.13");
  return {names, "cublas", "install cuBLAS, or set FUSEJIT_CUBLASLT to the library"};
}

struct Cublas::Api {
  /// Null if there is no library.
  static const Api* open(const Driver& driver, const fs::path& setting) try {
    return new Api{Cublas::library(driver.version).open(setting)};
  } catch (const Error& error) {
    log::warn("products of over 16 rows will be slow without cuBLASLt: {}", error.what());
    return nullptr;
  }

  void check(int status) const {
    if (status != 0) fail(ErrorKind::driver, "cuBLASLt failed: {}", status_name(status));
  }

  using Object = std::unique_ptr<void, Destroy*>;

  template <class Make, class... Args>
  Object make(Make* create_it, Destroy* destroy_it, Args... args) const {
    Handle made = nullptr;
    check(create_it(&made, args...));
    return {made, destroy_it};
  }

  template <class Value>
  void set(SetAttribute* setter, const Object& object, int attribute, Value value) const {
    check(setter(object.get(), attribute, static_cast<const void*>(&value), sizeof value));
  }

  /// It counts along the contiguous dimension first.
  Object layout_of(const Matrix& matrix) const {
    const DataType type = matrix.dtype == DType::fp32   ? fp32
                          : matrix.dtype == DType::fp16 ? fp16
                                                        : bf16;
    const auto rows = static_cast<std::uint64_t>(matrix.rows);
    const auto columns = static_cast<std::uint64_t>(matrix.columns);
    return make(create_layout, destroy_layout, type, matrix.by_row ? columns : rows,
                matrix.by_row ? rows : columns, matrix.spacing);
  }

  SharedLibrary library;
  FUSEJIT_IMPORT_AS(Create, create, cublasLtCreate);
  FUSEJIT_IMPORT_AS(StatusName, status_name, cublasLtGetStatusName);
  FUSEJIT_IMPORT_AS(CreateProduct, create_product, cublasLtMatmulDescCreate);
  FUSEJIT_IMPORT_AS(Destroy, destroy_product, cublasLtMatmulDescDestroy);
  FUSEJIT_IMPORT_AS(SetAttribute, set_product, cublasLtMatmulDescSetAttribute);
  FUSEJIT_IMPORT_AS(CreateLayout, create_layout, cublasLtMatrixLayoutCreate);
  FUSEJIT_IMPORT_AS(Destroy, destroy_layout, cublasLtMatrixLayoutDestroy);
  FUSEJIT_IMPORT_AS(Create, create_preference, cublasLtMatmulPreferenceCreate);
  FUSEJIT_IMPORT_AS(Destroy, destroy_preference, cublasLtMatmulPreferenceDestroy);
  FUSEJIT_IMPORT_AS(SetAttribute, set_preference, cublasLtMatmulPreferenceSetAttribute);
  FUSEJIT_IMPORT_AS(GetHeuristic, get_heuristic, cublasLtMatmulAlgoGetHeuristic);
  FUSEJIT_IMPORT_AS(Multiply, multiply, cublasLtMatmul);
};

const Cublas* Cublas::get(const DeviceScope& scope, const fs::path& setting) {
  struct Opened {
    const Api* api;
    std::map<unsigned long long, const Cublas*> by_context = {};
  };
  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  static auto& libraries = *new std::map<fs::path, Opened>;

  const std::scoped_lock lock(mutex);
  if (!libraries.contains(setting))
    libraries.emplace(setting, Opened{Api::open(scope.driver(), setting)});
  Opened& opened = libraries.at(setting);
  const Cublas*& cublas = opened.by_context[scope.context_id()];
  if (cublas == nullptr && opened.api != nullptr) cublas = new Cublas(*opened.api, scope.driver());
  return cublas;
}

Cublas::Cublas(const Api& api, const Driver& driver) : api_(api) {
  const RelaxedCapture relaxed(driver);  // Making a handle allocates.
  api.check(api.create(&handle_));
}

bool Cublas::multiply(Stream stream, const MatrixProduct& product, void* workspace) const {
  // Its matrices are by column, so it is asked for out^T = weight x^T.
  const bool uses_tf32 = product.allow_tf32 && product.x.dtype == DType::fp32;
  const auto description =
      api_.make(api_.create_product, api_.destroy_product, uses_tf32 ? in_tf32 : in_fp32, fp32);
  api_.set(api_.set_product, description, operation_a,
           product.weight.by_row ? transposed : as_it_is);
  api_.set(api_.set_product, description, operation_b, product.x.by_row ? as_it_is : transposed);
  if (product.bias != nullptr) {
    api_.set(api_.set_product, description, epilogue, epilogue_bias);
    api_.set(api_.set_product, description, bias_pointer, product.bias);
  }
  const Matrix& added = product.residual ? *product.residual : product.out;
  const auto a = api_.layout_of(product.weight), b = api_.layout_of(product.x);
  const auto c = api_.layout_of(added), d = api_.layout_of(product.out);

  constexpr std::size_t alignment = 256, usable = workspace_bytes - alignment;
  std::size_t room = workspace_bytes;
  std::align(alignment, usable, workspace, room);
  const auto preference = api_.make(api_.create_preference, api_.destroy_preference);
  api_.set(api_.set_preference, preference, cublas::workspace_bytes, usable);
  api_.set(api_.set_preference, preference, reductions, reduction_in_compute_type);
  const auto bits = [](const void* address) { return std::bit_cast<std::uintptr_t>(address); };
  int attribute = alignment_a;
  for (const std::uintptr_t address :
       {bits(product.weight.data), bits(product.x.data), bits(added.data) | bits(product.bias),
        bits(product.out.data) | bits(product.bias)}) {
    // Telling it of more than it can use would let the allocator's whims change the bits.
    api_.set(api_.set_preference, preference, attribute++, 1U << std::countr_zero(address | 16));
  }

  Heuristic best{};
  int found = 0;
  const int status = api_.get_heuristic(handle_, description.get(), a.get(), b.get(), c.get(),
                                        d.get(), preference.get(), 1, &best, &found);
  if (status != not_supported) api_.check(status);
  if (found == 0) return false;
  const float alpha = 1.0f, beta = product.residual ? 1.0f : 0.0f;
  api_.check(api_.multiply(handle_, description.get(), &alpha, product.weight.data, a.get(),
                           product.x.data, b.get(), &beta, added.data, c.get(),
                           const_cast<void*>(product.out.data), d.get(), &best.algorithm, workspace,
                           usable, stream));
  return true;
}

}  // namespace fusejit
