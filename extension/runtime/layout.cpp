// A tensor's pointer, sizes, strides, type and device.
#include <set>

#include <fusejit/aten/tensor.h>

#include "dlpack.hpp"
#include "python.h"

namespace fusejit::aten {
namespace {

using python::Object;
namespace dlpack = python::dlpack;

/// From torch 2.10 on, a C function that shows a tensor's own arrays of sizes and strides.
auto find_borrow() -> decltype(dlpack::ExchangeApi::borrow) {
  const Object type = Object::borrow(python::torch_function("Tensor"));
  if (PyObject_HasAttrString(type.get(), "__dlpack_c_exchange_api__") == 0) return nullptr;
  const Object capsule = python::attribute(type, "__dlpack_c_exchange_api__");
  if (PyCapsule_IsValid(capsule.get(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  while (api != nullptr && api->major != dlpack::major_version) api = api->older;
  return api == nullptr ? nullptr : api->borrow;
}

ScalarType scalar_type_of(dlpack::Type type) {
#define FUSEJIT_ROW(name, number, Type, python_name, type_code) \
  if (static_cast<int>(type.code) == (type_code) && type.bits == 8 * sizeof(Type)) return k##name;
  FUSEJIT_SCALAR_TYPES(FUSEJIT_ROW)
#undef FUSEJIT_ROW
  return ScalarType::Undefined;
}

/// sizes() may outlive the Tensor that gave it, so each distinct list is kept for good.
const int64_t* kept(const Object& tuple) {
  static auto& lists = *new std::set<std::vector<int64_t>>;
  std::vector<int64_t> numbers;
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple.get()); ++i)
    numbers.push_back(python::to_integer(Object::borrow(PyTuple_GetItem(tuple.get(), i))));
  return lists.insert(std::move(numbers)).first->data();
}

}  // namespace

const Tensor::View& Tensor::read() const {
  if (view_.epoch == python::epoch) return view_;
  static constexpr int64_t zero = 0;
  if (!defined()) {
    view_ = {0, nullptr, &zero, &zero, 1};
  } else if (!read_dlpack()) {
    read_attributes();
  }
  view_.epoch = python::epoch;
  return view_;
}

bool Tensor::read_dlpack() const {
  static const auto borrow = find_borrow();
  dlpack::Tensor view;
  if (borrow == nullptr || borrow(object_.get(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  const bool on_gpu = view.device_type == dlpack::DeviceType::cuda;
  if (!on_gpu && view.device_type != dlpack::DeviceType::cpu) return false;
  if (view.rank > 0 && view.strides == nullptr) return false;
  view_ = {0,
           static_cast<char*>(view.data) + view.byte_offset,
           view.shape,
           view.strides,
           static_cast<std::size_t>(view.rank),
           scalar_type_of(view.type),
           on_gpu ? Device(kCUDA, static_cast<DeviceIndex>(view.device)) : Device(kCPU)};
  return true;
}

void Tensor::read_attributes() const {
  TORCH_CHECK(python::attribute(object_, "layout").get() == python::torch_function("strided"),
              "a tensor that is not strided needs torch's own build; pass routes=\"torch\"");
  const Object sizes = python::call_method("size", {*this});
  view_ = {0,
           reinterpret_cast<void*>(python::to_integer(python::call_method("data_ptr", {*this}))),
           kept(sizes),
           kept(python::call_method("stride", {*this})),
           static_cast<std::size_t>(PyTuple_Size(sizes.get())),
           python::scalar_type_of(python::attribute(object_, "dtype").get()),
           Device(python::to_text(python::attribute(object_, "device")))};
}

int64_t maybe_wrap_dim(int64_t dim, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank,
                    "Dimension out of range (expected to be in range of [", -rank, ", ", rank - 1,
                    "], but got ", dim, ")");
  return dim < 0 ? dim + rank : dim;
}

namespace {

int64_t pick(IntArrayRef values, int64_t dim) {
  TORCH_CHECK_INDEX(!values.empty(), "Dimension specified as ", dim,
                    " but tensor has no dimensions");
  return values[static_cast<std::size_t>(maybe_wrap_dim(dim, static_cast<int64_t>(values.size())))];
}

}  // namespace

IntArrayRef Tensor::sizes() const { return {read().sizes, read().rank}; }
IntArrayRef Tensor::strides() const { return {read().strides, read().rank}; }
int64_t Tensor::size(int64_t dim) const { return pick(sizes(), dim); }
int64_t Tensor::stride(int64_t dim) const { return pick(strides(), dim); }
int64_t Tensor::dim() const { return static_cast<int64_t>(read().rank); }
bool Tensor::is_same_size(const Tensor& other) const { return sizes() == other.sizes(); }

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (const int64_t size : sizes()) count *= size;
  return count;
}

bool Tensor::is_contiguous(MemoryFormat format) const {
  if (format != MemoryFormat::Contiguous)
    return is_true(python::call_method("is_contiguous", {*this, {"memory_format", format}}));
  const View& view = read();
  bool dense = true;
  int64_t count = 1;
  for (std::size_t dim = view.rank; dim-- > 0; count *= view.sizes[dim])
    dense &= view.sizes[dim] == 1 || view.strides[dim] == count;
  return dense || count == 0;
}

namespace {

/// Some of a tensor's queries are in Python only as operators.
bool ask(const char* query, python::Arguments arguments) {
  const Object aten = python::attribute(Object::borrow(python::torch_function("ops")), "aten");
  const Object overload = python::attribute(python::attribute(aten, query), "default");
  return is_true(python::call(overload.get(), arguments));
}

}  // namespace

bool Tensor::is_non_overlapping_and_dense() const {
  return is_contiguous() || ask("is_non_overlapping_and_dense", {*this});
}

MemoryFormat Tensor::suggest_memory_format() const {
  const MemoryFormat last = dim() == 4 ? MemoryFormat::ChannelsLast : MemoryFormat::ChannelsLast3d;
  const bool is_like = (dim() == 4 || dim() == 5) && ask("is_strides_like_format", {*this, last});
  return is_like ? last : MemoryFormat::Contiguous;
}

ScalarType Tensor::scalar_type() const {
  TORCH_CHECK(!defined() || read().type != ScalarType::Undefined, "the type ",
              python::to_text(python::attribute(object_, "dtype")),
              " needs torch's own build; pass routes=\"torch\"");
  return read().type;
}

Device Tensor::device() const {
  TORCH_CHECK(defined(), "tensor does not have a device");
  return read().device;
}

optional<Device> device_of(const Tensor& tensor) {
  return tensor.defined() ? optional(tensor.device()) : nullopt;
}

TensorOptions Tensor::options() const { return TensorOptions(device()).dtype(scalar_type()); }

void* Tensor::data_ptr() const {
  TORCH_CHECK(defined(), "Cannot access data pointer of Tensor that doesn't have storage");
  return read().data;
}

void* Tensor::data_of(ScalarType expected) const {
  TORCH_CHECK(scalar_type() == expected, "expected scalar type ", expected, " but found ",
              scalar_type());
  return read().data;
}

void Tensor::check_accessor(std::size_t rank, bool is_32_bit) const {
  TORCH_CHECK(
      !is_32_bit || numel() <= INT32_MAX,
      "numel needs to be smaller than int32_t max; otherwise, please use packed_accessor64");
  TORCH_CHECK(read().rank == rank, "TensorAccessor expected ", rank, " dims but tensor has ",
              dim());
}

}  // namespace fusejit::aten
