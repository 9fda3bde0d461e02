// The operations whose Python form differs from their C++ one.
#include <fusejit/aten/convert.h>
#include <fusejit/aten/functions.h>

#include "python.h"

namespace fusejit::python {
namespace {

aten::Tensor call_factory(const char* function, Arguments arguments,
                          const aten::TensorOptions& options, std::optional<aten::Device> device,
                          std::optional<aten::MemoryFormat> format) {
  const auto when = [](bool set) { return set ? Argument(true) : Argument(std::nullopt); };
  return aten::Tensor(call(torch_function(function), arguments,
                           {{"dtype", options.given_dtype()},
                            {"device", device},
                            {"memory_format", format},
                            {"pin_memory", when(options.pinned_memory())},
                            {"requires_grad", when(options.requires_grad())}}));
}

}  // namespace

aten::Tensor make(const char* function, Arguments arguments, const aten::TensorOptions& options) {
  return call_factory(function, arguments, options, options.device(), std::nullopt);
}

aten::Tensor make_formatted(const char* function, Arguments arguments,
                            const aten::TensorOptions& options,
                            std::optional<aten::MemoryFormat> format) {
  TORCH_CHECK(!format || !options.memory_format_opt(), function,
              " is given a memory format twice: in its options, and after them");
  const bool copies = std::string_view(function) != "empty";
  return call_factory(function, arguments, options,
                      copies ? options.device_opt() : options.device(),
                      format ? format : options.memory_format_opt());
}

aten::TensorOptions refusing_gradients(const aten::TensorOptions& options) {
  TORCH_CHECK(!options.requires_grad(),
              "this function takes no options with requires_grad; the factories in torch:: do");
  return options;
}

Numbers::Numbers(const Numbers* begin, const Numbers* end) {
  std::vector<Object> items;
  for (const Numbers* item = begin; item != end; ++item) items.push_back(item->object);
  object = list_of(items);
}

}  // namespace fusejit::python

namespace fusejit::aten {
namespace {

using python::Argument;
using python::Object;

Object tuple_of(std::initializer_list<indexing::TensorIndex> indices) {
  Object tuple = Object::steal(PyTuple_New(static_cast<Py_ssize_t>(indices.size())));
  Py_ssize_t at = 0;
  for (const auto& index : indices)
    PyTuple_SetItem(tuple.get(), at++, Object(index.object).release());
  return tuple;
}

/// What new_empty and its kin heed of `options`. The tensor has the type and device that they lack.
TensorOptions completed(const TensorOptions& options, const Tensor& tensor) {
  return TensorOptions(options.given_dtype().value_or(tensor.scalar_type()))
      .device(options.device_opt().value_or(tensor.device()))
      .pinned_memory(options.pinned_memory());
}

}  // namespace

Tensor::Tensor(Object tensor) : object_(std::move(tensor)) {}
Tensor::Tensor(const Tensor& other) = default;
Tensor::Tensor(Tensor&& other) noexcept
    : object_(std::move(other.object_)), view_(std::exchange(other.view_, {})) {}
Tensor::~Tensor() = default;

Tensor& Tensor::operator=(Tensor other) & noexcept {
  object_ = std::move(other.object_);
  view_ = other.view_;
  return *this;
}

Tensor Tensor::Tensor_of(const Object& result) { return Tensor(result); }

TensorPair Tensor::TensorPair_of(const Object& result) {
  const TensorVector both = TensorVector_of(result);
  return {both.at(0), both.at(1)};
}

TensorVector Tensor::TensorVector_of(const Object& result) {
  TensorVector tensors;
  for (Py_ssize_t i = 0; i < PyTuple_Size(result.get()); ++i)
    tensors.emplace_back(Object::borrow(PyTuple_GetItem(result.get(), i)));
  return tensors;
}

int64_t Tensor::storage_offset() const {
  return python::to_integer(python::call_method("storage_offset", {*this}));
}

bool Tensor::requires_grad() const {
  return defined() && is_true(python::attribute(object_, "requires_grad"));
}

Scalar Tensor::item() const {
  const Object value = python::call_method("item", {*this});
  if (PyBool_Check(value.get())) return is_true(value);
  if (PyFloat_Check(value.get())) return PyFloat_AsDouble(value.get());
  return python::to_integer(value);
}

Tensor Tensor::contiguous(MemoryFormat format) const {
  if (is_contiguous(format)) return *this;
  return Tensor(python::call_method("contiguous", {*this, {"memory_format", format}}));
}

Tensor Tensor::to(TensorOptions options, bool non_blocking, bool copy) const {
  python::refusing_gradients(options);
  return Tensor(python::call_method("to", {*this,
                                           {"device", options.device_opt()},
                                           {"dtype", options.given_dtype()},
                                           {"non_blocking", non_blocking},
                                           {"copy", copy},
                                           {"memory_format", options.memory_format_opt()}}));
}

Tensor Tensor::to(Device device, ScalarType type, bool non_blocking, bool copy) const {
  return to(TensorOptions(device).dtype(type), non_blocking, copy);
}

Tensor Tensor::new_empty(IntArrayRef sizes, TensorOptions options) const {
  return empty(sizes, completed(options, *this));
}
Tensor Tensor::new_zeros(IntArrayRef sizes, TensorOptions options) const {
  return zeros(sizes, completed(options, *this));
}
Tensor Tensor::new_ones(IntArrayRef sizes, TensorOptions options) const {
  return ones(sizes, completed(options, *this));
}
Tensor Tensor::new_full(IntArrayRef sizes, const Scalar& value, TensorOptions options) const {
  return full(sizes, value, completed(options, *this));
}

Tensor Tensor::slice(int64_t dim, optional<int64_t> start, optional<int64_t> end,
                     int64_t step) const {
  const Object aten = python::attribute(Object::borrow(python::torch_function("ops")), "aten");
  return Tensor(python::call(python::attribute(python::attribute(aten, "slice"), "Tensor").get(),
                             {*this, dim, start, end, step}));
}

Tensor Tensor::index(std::initializer_list<indexing::TensorIndex> indices) const {
  return Tensor(python::call_method("__getitem__", {*this, tuple_of(indices)}));
}

Tensor& Tensor::index_put_(std::initializer_list<indexing::TensorIndex> indices,
                           const Tensor& values) {
  python::call_method("__setitem__", {*this, tuple_of(indices), values});
  return *this;
}

Tensor& Tensor::index_put_(std::initializer_list<indexing::TensorIndex> indices,
                           const Scalar& value) {
  python::call_method("__setitem__", {*this, tuple_of(indices), value});
  return *this;
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  out << python::to_text(Argument(tensor).object);
  ++python::epoch;
  return out;
}

indexing::Slice::Slice(optional<int64_t> start, optional<int64_t> stop, optional<int64_t> step)
    : object(python::call(reinterpret_cast<PyObject*>(&PySlice_Type), {start, stop, step})) {}

indexing::TensorIndex::TensorIndex(nullopt_t) : object(Object::borrow(Py_None)) {}
indexing::TensorIndex::TensorIndex(EllipsisIndexType) : object(Object::borrow(Py_Ellipsis)) {}
indexing::TensorIndex::TensorIndex(const Slice& slice) : object(slice.object) {}
indexing::TensorIndex::TensorIndex(const Tensor& tensor) : object(Argument(tensor).object) {}
indexing::TensorIndex::TensorIndex(const char* dots) : TensorIndex(Ellipsis) {
  TORCH_CHECK_VALUE(std::string_view(dots) == "...", "the only text that can index is \"...\"");
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it is a member in torch.
bool Context::deterministicAlgorithms() const {
  return is_true(python::call("_get_deterministic_algorithms", {}));
}

Context& globalContext() {
  static Context context;
  return context;
}

NoGradGuard::NoGradGuard() : was_enabled_(is_true(python::call("is_grad_enabled", {}))) {
  python::call("_set_grad_enabled", {false});
}

// NOLINTNEXTLINE(bugprone-exception-escape): this builtin fails only for want of memory.
NoGradGuard::~NoGradGuard() { python::call("_set_grad_enabled", {was_enabled_}); }

}  // namespace fusejit::aten
