#ifndef FUSEJIT_ATEN_TENSOR_H
#define FUSEJIT_ATEN_TENSOR_H

#include <cstdint>
#include <tuple>
#include <vector>

#include <fusejit/aten/accessor.h>
#include <fusejit/aten/call.h>
#include <fusejit/aten/indexing.h>
#include <fusejit/aten/operations.h>

namespace fusejit::aten {

using std::int64_t;
using TensorPair = std::tuple<Tensor, Tensor>;
using TensorVector = std::vector<Tensor>;

/// Only `{}` converts to this, and more readily than to any class.
enum class EmptyBraces : std::int8_t {};

/// What Tensor::type() gives.
class DeprecatedTypeProperties {
 public:
  DeprecatedTypeProperties(ScalarType type, bool on_gpu) : type_(type), on_gpu_(on_gpu) {}
  ScalarType scalarType() const { return type_; }
  bool is_cuda() const { return on_gpu_; }

 private:
  ScalarType type_;
  bool on_gpu_;
};

/// A Python tensor. Its layout is read from memory, and all else is asked of Python.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(python::Object tensor);
  Tensor(const Tensor& other);
  Tensor(Tensor&& other) noexcept;
  ~Tensor();

  /// As in torch, assigning to a temporary, as in x[0] = y, writes to its elements.
  Tensor& operator=(Tensor other) & noexcept;
  Tensor& operator=(const Tensor& other) && { return copy_(other); }
  Tensor& operator=(const Scalar& value) && { return fill_(value); }

  const python::Object& object() const { return object_; }
  bool defined() const { return object_.get() != nullptr; }
  bool is_same(const Tensor& other) const { return object_.get() == other.object_.get(); }
  void reset() { *this = Tensor(); }

  IntArrayRef sizes() const;
  IntArrayRef strides() const;
  int64_t size(int64_t dim) const;
  int64_t stride(int64_t dim) const;
  int64_t dim() const;
  int64_t ndimension() const { return dim(); }
  int64_t numel() const;
  int64_t storage_offset() const;
  bool is_contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
  bool is_non_overlapping_and_dense() const;
  MemoryFormat suggest_memory_format() const;
  bool is_same_size(const Tensor& other) const;
  bool requires_grad() const;

  ScalarType scalar_type() const;
  TypeMeta dtype() const { return TypeMeta(scalar_type()); }
  DeprecatedTypeProperties type() const { return {scalar_type(), is_cuda()}; }
  bool is_floating_point() const { return isFloatingType(scalar_type()); }
  int64_t element_size() const { return static_cast<int64_t>(itemsize()); }
  std::size_t itemsize() const { return elementSize(scalar_type()); }
  std::size_t nbytes() const { return static_cast<std::size_t>(numel()) * itemsize(); }

  Device device() const;
  DeviceIndex get_device() const { return device().index(); }
  bool is_cuda() const { return defined() && device().is_cuda(); }
  bool is_cpu() const { return defined() && device().is_cpu(); }
  TensorOptions options() const;

  void* data_ptr() const;
  void* mutable_data_ptr() const { return data_ptr(); }
  const void* const_data_ptr() const { return data_ptr(); }

  /// Throws unless the elements are of type T.
  template <class T>
  T* data_ptr() const {
    return static_cast<T*>(data_of(CppTypeToScalarType<std::remove_const_t<T>>::value));
  }
  template <class T>
  T* mutable_data_ptr() const {
    return data_ptr<T>();
  }
  template <class T>
  const T* const_data_ptr() const {
    return data_ptr<T>();
  }
  template <class T>
  T* data() const {
    return data_ptr<T>();
  }

  template <class T, std::size_t N>
  TensorAccessor<T, N> accessor() const {
    check_accessor(N, false);
    return {data_ptr<T>(), sizes().data(), strides().data()};
  }
  template <class T, std::size_t N, template <class> class Traits = DefaultPtrTraits,
            class Index = int64_t>
  GenericPackedTensorAccessor<T, N, Traits, Index> packed_accessor() const {
    check_accessor(N, false);
    return {data_ptr<T>(), sizes().data(), strides().data()};
  }
  template <class T, std::size_t N, template <class> class Traits = DefaultPtrTraits>
  PackedTensorAccessor32<T, N, Traits> packed_accessor32() const {
    check_accessor(N, true);
    return packed_accessor<T, N, Traits, std::int32_t>();
  }
  template <class T, std::size_t N, template <class> class Traits = DefaultPtrTraits>
  PackedTensorAccessor64<T, N, Traits> packed_accessor64() const {
    return packed_accessor<T, N, Traits, int64_t>();
  }

  Scalar item() const;
  template <class T>
  T item() const {
    return item().to<T>();
  }

  Tensor contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
  Tensor to(TensorOptions options, bool non_blocking = false, bool copy = false) const;
  Tensor to(Device device, ScalarType type, bool non_blocking = false, bool copy = false) const;
  Tensor to(EmptyBraces, bool = false, bool = false) const = delete;
  Tensor to(const Tensor& other) const { return to(other.options()); }
  Tensor toType(ScalarType type) const { return to(type); }
  Tensor cpu() const { return to(kCPU); }
  Tensor cuda() const { return to(kCUDA); }
  Tensor new_empty(IntArrayRef sizes, TensorOptions options = {}) const;
  Tensor new_zeros(IntArrayRef sizes, TensorOptions options = {}) const;
  Tensor new_ones(IntArrayRef sizes, TensorOptions options = {}) const;
  Tensor new_full(IntArrayRef sizes, const Scalar& value, TensorOptions options = {}) const;

  Tensor slice(int64_t dim = 0, optional<int64_t> start = nullopt, optional<int64_t> end = nullopt,
               int64_t step = 1) const;
  Tensor operator[](int64_t index) const { return select(0, index); }
  Tensor index(std::initializer_list<indexing::TensorIndex> indices) const;
  Tensor& index_put_(std::initializer_list<indexing::TensorIndex> indices, const Tensor& values);
  Tensor& index_put_(std::initializer_list<indexing::TensorIndex> indices, const Scalar& value);

  // NOLINTBEGIN(bugprone-macro-parentheses)
#define FUSEJIT_METHOD(name, parameters, ...) \
  Tensor name parameters const { return Tensor(python::call_method(#name, {*this, __VA_ARGS__})); }
  FUSEJIT_METHOD(view, (IntArrayRef sizes), sizes)
  FUSEJIT_METHOD(view, (ScalarType type), type)
  FUSEJIT_METHOD(view_as, (const Tensor& other), other)
  FUSEJIT_METHOD(reshape_as, (const Tensor& other), other)
  FUSEJIT_METHOD(expand, (IntArrayRef sizes), sizes)
  FUSEJIT_METHOD(expand_as, (const Tensor& other), other)
  FUSEJIT_METHOD(repeat, (IntArrayRef repeats), repeats)
  FUSEJIT_METHOD(unfold, (int64_t dim, int64_t size, int64_t step), dim, size, step)
  FUSEJIT_METHOD(type_as, (const Tensor& other), other)
#undef FUSEJIT_METHOD

#define FUSEJIT_IN_PLACE(name, parameters, ...)       \
  Tensor& name parameters const {                     \
    python::call_method(#name, {*this, __VA_ARGS__}); \
    return const_cast<Tensor&>(*this);                \
  }
#define FUSEJIT_UNARY(name) FUSEJIT_IN_PLACE(name##_, (), )
#define FUSEJIT_BINARY(name)                              \
  FUSEJIT_IN_PLACE(name##_, (const Tensor& other), other) \
  FUSEJIT_IN_PLACE(name##_, (const Scalar& other), other)
  FUSEJIT_UNARY_OPERATIONS(FUSEJIT_UNARY)
  FUSEJIT_BINARY_OPERATIONS(FUSEJIT_BINARY)
  FUSEJIT_UNARY(zero)
  FUSEJIT_BINARY(fill)
  FUSEJIT_IN_PLACE(add_, (const Tensor& other, const Scalar& alpha = 1), other, {"alpha", alpha})
  FUSEJIT_IN_PLACE(add_, (const Scalar& other, const Scalar& alpha = 1), other, {"alpha", alpha})
  FUSEJIT_IN_PLACE(sub_, (const Tensor& other, const Scalar& alpha = 1), other, {"alpha", alpha})
  FUSEJIT_IN_PLACE(sub_, (const Scalar& other, const Scalar& alpha = 1), other, {"alpha", alpha})
  FUSEJIT_IN_PLACE(clamp_, (const optional<Scalar>& min, const optional<Scalar>& max = nullopt),
                   min, max)
  FUSEJIT_IN_PLACE(copy_, (const Tensor& source, bool non_blocking = false), source, non_blocking)
  FUSEJIT_IN_PLACE(masked_fill_, (const Tensor& mask, const Scalar& value), mask, value)
  FUSEJIT_IN_PLACE(addmm_,
                   (const Tensor& a, const Tensor& b, const Scalar& beta = 1,
                    const Scalar& alpha = 1),
                   a, b, {"beta", beta}, {"alpha", alpha})
  FUSEJIT_IN_PLACE(scatter_add_, (int64_t dim, const Tensor& index, const Tensor& source), dim,
                   index, source)
  FUSEJIT_IN_PLACE(index_add_, (int64_t dim, const Tensor& index, const Tensor& source), dim, index,
                   source)
  FUSEJIT_IN_PLACE(resize_, (IntArrayRef sizes), sizes)
  FUSEJIT_IN_PLACE(unsqueeze_, (int64_t dim), dim)
  FUSEJIT_IN_PLACE(squeeze_, (int64_t dim), dim)
  FUSEJIT_IN_PLACE(transpose_, (int64_t a, int64_t b), a, b)
#undef FUSEJIT_BINARY
#undef FUSEJIT_UNARY
#undef FUSEJIT_IN_PLACE

#define FUSEJIT_OPERATION(Result, name, parameters, ...)                  \
  Result name parameters const {                                          \
    return Result##_of(python::call_method(#name, {*this, __VA_ARGS__})); \
  }
#define FUSEJIT_UNARY(name) FUSEJIT_OPERATION(Tensor, name, (), )
  static Tensor Tensor_of(const python::Object& result);
  static TensorPair TensorPair_of(const python::Object& result);
  static TensorVector TensorVector_of(const python::Object& result);
  FUSEJIT_ALL_OPERATIONS
#undef FUSEJIT_UNARY
#undef FUSEJIT_OPERATION
#define FUSEJIT_DELETED(name, ...) Tensor name(__VA_ARGS__) const = delete;
  FUSEJIT_UNCLEAR_BRACES(FUSEJIT_DELETED)
  FUSEJIT_DELETED(clamp_, EmptyBraces, EmptyBraces = {})
  FUSEJIT_DELETED(masked_fill_, const Tensor&, EmptyBraces)
#undef FUSEJIT_DELETED
  // NOLINTEND(bugprone-macro-parentheses)

 private:
  struct View {
    std::uint64_t epoch = 0;  ///< When it was read. It is stale once Python has run again.
    void* data = nullptr;
    const int64_t* sizes = nullptr;
    const int64_t* strides = nullptr;
    std::size_t rank = 0;
    ScalarType type = ScalarType::Undefined;
    Device device = kCPU;
  };

  const View& read() const;
  bool read_dlpack() const;
  void read_attributes() const;
  void* data_of(ScalarType expected) const;
  void check_accessor(std::size_t rank, bool is_32_bit) const;

  python::Object object_;
  mutable View view_;
};

using TensorBase = Tensor;

std::ostream& operator<<(std::ostream& out, const Tensor& tensor);
optional<Device> device_of(const Tensor& tensor);
int64_t maybe_wrap_dim(int64_t dim, int64_t rank);

}  // namespace fusejit::aten

#endif
