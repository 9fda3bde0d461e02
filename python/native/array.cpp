#include "native/array.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include <dlfcn.h>

#include "support/error.hpp"

namespace fusejit::python {
namespace {

using namespace nb::literals;
using enum dlpack::TypeCode;

struct TypeNames {
  dlpack::Type dlpack;
  const char* usual;
};

/// In the order of DType.
constexpr std::array<TypeNames, 15> types{{
    {{floating, 32}, "float32"},
    {{floating, 16}, "float16"},
    {{bfloat, 16}, "bfloat16"},
    {{floating, 64}, "float64"},
    {{fp8_e4m3, 8}, "float8_e4m3fn"},
    {{fp8_e5m2, 8}, "float8_e5m2"},
    {{signed_integer, 8}, "int8"},
    {{signed_integer, 16}, "int16"},
    {{signed_integer, 32}, "int32"},
    {{signed_integer, 64}, "int64"},
    {{unsigned_integer, 8}, "uint8"},
    {{unsigned_integer, 16}, "uint16"},
    {{unsigned_integer, 32}, "uint32"},
    {{unsigned_integer, 64}, "uint64"},
    {{boolean, 8}, "bool"},
}};

bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

/// The at::Tensor in a Python one, which is a pointer to its implementation.
const void* const* cpp_tensor(nb::handle tensor) {
  return reinterpret_cast<const void* const*>(tensor.ptr() + 1);
}

const dlpack::ExchangeApi* find_exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* name = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  const auto* api =
      static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), name));
  while (api != nullptr && api->major != dlpack::major_version) api = api->older;
  return api != nullptr && api->borrow != nullptr ? api : nullptr;
}

/// CuPy divides a negative stride by the element's size as unsigned. Its bytes are still right.
void adopt_export(Array& array, const dlpack::Tensor& view) {
  array.adopt(view);
  if (!array.typed) return;
  const std::size_t size = size_of(array.dtype);
  for (const std::int64_t stride : std::exchange(array.strides, {})) {
    const std::uint64_t bytes = static_cast<std::uint64_t>(stride) * size;
    array.strides.push_back(static_cast<std::int64_t>(bytes) / static_cast<std::int64_t>(size));
  }
}

}  // namespace

void Array::adopt(const dlpack::Tensor& view) {
  data = view.data == nullptr ? nullptr : static_cast<std::byte*>(view.data) + view.byte_offset;
  device = view.device;
  on_gpu = is_gpu(view.device_type);

  const auto type = std::ranges::find(types, view.type, &TypeNames::dlpack);
  typed = type != types.end();
  if (typed) dtype = static_cast<DType>(type - types.begin());

  const auto rank = static_cast<std::size_t>(view.rank);
  std::int64_t count = 1;
  contiguous = true;
  for (std::size_t dim = rank; dim-- > 0; count *= view.shape[dim]) {
    contiguous &= view.strides == nullptr || view.shape[dim] == 1 || view.strides[dim] == count;
  }
  empty = count == 0;
  contiguous |= empty;

  shaped = rank <= Dims::capacity;
  if (shaped) shape = Dims(std::span(view.shape, rank));
  if (shaped && !contiguous) strides = Dims(std::span(view.strides, rank));
}

const char* Array::why_unwritable() const {
  if (read_only) return "the array is read-only";
  if (is_copy) return "its library gave a copy, so that writes would be lost";
  return is_immutable ? "JAX's arrays are read-only" : nullptr;
}

const char* usual_name(DType dtype) { return types.at(static_cast<std::size_t>(dtype)).usual; }

std::optional<DType> dtype_named(nb::handle object) {
  // NumPy's dtypes have the first, its scalar types the second, and torch's only print theirs.
  const nb::str text(nb::getattr(object, "name", nb::getattr(object, "__name__", object)));
  std::string_view name = text.c_str();
  name.remove_prefix(name.rfind('.') + 1);
  for (std::size_t i = 0; i < types.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (name == usual_name(dtype) || name == name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

nb::object as_tuple(const Dims& sizes) {
  nb::object tuple = nb::steal(PyTuple_New(static_cast<Py_ssize_t>(sizes.size())));
  for (Py_ssize_t i = 0; const std::int64_t size : sizes)
    PyTuple_SetItem(tuple.ptr(), i++, PyLong_FromLongLong(size));
  return tuple;
}

Array read_dlpack(nb::handle object, Stream stream) {
  // The protocol numbers the legacy default stream 1, as the driver does.
  const std::uintptr_t number = stream == nullptr ? 1 : reinterpret_cast<std::uintptr_t>(stream);
  const nb::object method = object.attr("__dlpack__");
  Array array;
  try {
    array.owner =
        method("stream"_a = number, "max_version"_a = nb::make_tuple(dlpack::major_version, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    array.owner = method("stream"_a = number);  // A producer from before DLPack 1.0.
  }

  // The capsule is left unconsumed, so it releases the array itself.
  PyObject* capsule = array.owner.ptr();
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    adopt_export(array,
                 *static_cast<const dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor")));
    return array;
  }
  const auto* versioned = static_cast<const dlpack::VersionedTensor*>(
      PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (versioned == nullptr) throw nb::python_error();
  if (versioned->major != dlpack::major_version)
    reject("the array is in DLPack {}; fusejit reads DLPack 1", versioned->major);
  adopt_export(array, versioned->tensor);
  array.read_only = (versioned->flags & dlpack::VersionedTensor::read_only) != 0;
  array.is_copy = (versioned->flags & dlpack::VersionedTensor::is_copy) != 0;
  return array;
}

const Torch* Torch::get() {
  static constinit const Torch* instance = nullptr;  // Guarded by the GIL.
  if (instance != nullptr) [[likely]]
    return instance;
  // This waits for an import that another thread has under way.
  const nb::object module = nb::steal(PyImport_GetModule(nb::str("torch").ptr()));
  if (module.is_valid() && !module.is_none()) instance = new Torch(module.inc_ref());
  return instance;
}

Torch::Torch(nb::handle module) : module_(module), exchange_(find_exchange_api(tensor_type_)) {
  for (const TypeNames& names : types) dtypes_.push_back(module.attr(names.usual));
}

std::optional<DType> Torch::dtype_of(nb::handle object) const {
  const auto found =
      std::ranges::find_if(dtypes_, [&](nb::handle dtype) { return dtype.is(object); });
  if (found == dtypes_.end()) return std::nullopt;
  return static_cast<DType>(found - dtypes_.begin());
}

bool Torch::is_tensor(nb::handle object) const {
  return PyType_IsSubtype(Py_TYPE(object.ptr()),
                          reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
}

bool Torch::is_plain_tensor(nb::handle object) const {
  return object.type().is(tensor_type_) || object.type().is(parameter_type_);
}

const Torch::Shortcuts* Torch::shortcuts(nb::handle tensor) const {
  if (shortcuts_) [[likely]]
    return *shortcuts_;
  // Finding the symbols takes a tenth of a first call from disk, or about this many questions.
  constexpr int questions_worth_a_search = 256;
  if (++questions_ < questions_worth_a_search) return nullptr;
  static constinit Shortcuts its{};
  const auto implementation = nb::cast<std::uintptr_t>(tensor.attr("_cdata"));
  const nb::bytes path(nb::module_::import_("os").attr("fsencode")(core_.attr("__file__")));
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  const auto find = [&]<class Function>(Function*& function, const char* symbol) {
    return (function = reinterpret_cast<Function*>(dlsym(library, symbol))) != nullptr;
  };
  const bool found =
      *reinterpret_cast<const std::uintptr_t*>(cpp_tensor(tensor)) == implementation &&
      find(its.is_neg, "_ZN2at6native6is_negERKNS_6TensorE") &&
      find(its.is_inference, "_ZN2at6native12is_inferenceERKNS_6TensorE") &&
      find(its.bump_version, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE") &&
      find(its.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv") &&
      find(its.is_grad_enabled, "_ZN3c108GradMode10is_enabledEv") &&
      find(its.count_modes, "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv") &&
      find(its.tracing_state, "_ZN5torch3jit6tracer15getTracingStateEv") &&
      find(its.is_key_on, "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE");
  its.pre_dispatch_key = nb::cast<std::uint16_t>(pre_dispatch_key_.attr("value"));
  return shortcuts_.emplace(found ? &its : nullptr);
}

bool Torch::needs_gradient(nb::handle tensor) const {
  const Shortcuts* quick = shortcuts(tensor);
  if (quick != nullptr)
    return quick->requires_grad(*cpp_tensor(tensor)) && quick->is_grad_enabled();
  return is_true(tensor.attr("requires_grad")) && is_true(is_grad_enabled_());
}

bool Torch::is_watched() const {
  if (PyLong_AsLong(nb::getattr(forward_ad_, current_level_).ptr()) >= 0) return true;
  if (const Shortcuts* quick = shortcuts_.value_or(nullptr))
    return quick->count_modes() != 0 || quick->is_key_on(quick->pre_dispatch_key) ||
           quick->tracing_state();
  return PyLong_AsLong(count_modes_().ptr()) != 0 || is_traced_before_dispatch() ||
         (!is_tracing_.is_none() && is_true(is_tracing_()));
}

bool Torch::is_traced_before_dispatch() const {
  // Asking for the key takes 0.3 us, so most calls skip it. Such a tracer leaves two quicker signs:
  // a flag, which another thread may clear, and a function mode, which autograd.grad suspends.
  return (is_true(nb::getattr(python_dispatch_, in_mode_)) ||
          PyLong_AsLong(count_function_modes_().ptr()) != 0) &&
         is_true(is_key_on_(pre_dispatch_key_));
}

bool Torch::read(nb::handle tensor, Array& array) const {
  // Negation and conjugation may be lazy, and then neither the memory nor DLPack shows them.
  const Shortcuts* quick = shortcuts(tensor);
  return read_memory(tensor, array) &&
         !(quick != nullptr ? quick->is_neg(cpp_tensor(tensor))
                            : is_true(tensor.attr("is_neg")())) &&
         (array.typed || !is_true(tensor.attr("is_conj")()));
}

bool Torch::read_memory(nb::handle tensor, Array& array) const {
  if (exchange_ != nullptr) [[likely]] {
    dlpack::Tensor view;
    if (exchange_->borrow(tensor.ptr(), &view) != 0) {
      PyErr_Clear();
      return false;
    }
    array.adopt(view);
  } else {
    try {
      read_attributes(tensor, array);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      return false;
    }
  }
  array.owner = nb::borrow(tensor);
  return array.empty || has_storage(tensor, array);
}

bool Torch::has_storage(nb::handle tensor, const Array& array) {
  // Without storage, as when it is fake or has been freed, the address is just the view's offset.
  // Memory is mapped far above any such, so most calls skip asking.
  const auto address = reinterpret_cast<std::uintptr_t>(array.data);
  if (address >= std::uintptr_t{1} << 40) [[likely]]
    return true;
  const nb::object offset = tensor.attr("storage_offset")() * tensor.attr("element_size")();
  return address != 0 && address != nb::cast<std::uintptr_t>(offset);
}

void Torch::read_attributes(nb::handle tensor, Array& array) const {
  using Numbers = std::vector<std::int64_t>;
  const auto shape = nb::cast<Numbers>(tensor.attr("shape"));
  const auto strides = nb::cast<Numbers>(tensor.attr("stride")());
  const std::optional<DType> dtype = dtype_of(tensor.attr("dtype"));
  array.adopt({reinterpret_cast<void*>(nb::cast<std::uintptr_t>(tensor.attr("data_ptr")())),
               is_true(tensor.attr("is_cuda")) ? dlpack::DeviceType::cuda : dlpack::DeviceType::cpu,
               nb::cast<int>(tensor.attr("get_device")()), static_cast<int>(shape.size()),
               dtype ? types.at(static_cast<std::size_t>(*dtype)).dlpack : dlpack::Type{opaque, 0},
               shape.data(), strides.data(), 0});
}

Stream Torch::current_stream(int device) const {
  if (exchange_ == nullptr) [[unlikely]] {
    const nb::object number = core_.attr("_cuda_getCurrentRawStream")(device);
    return reinterpret_cast<Stream>(nb::cast<std::uintptr_t>(number));
  }
  void* stream = nullptr;
  if (exchange_->current_stream(dlpack::DeviceType::cuda, device, &stream) != 0)
    throw nb::python_error();
  return static_cast<Stream>(stream);
}

void Torch::mark_changed(nb::handle tensor) const {
  const Shortcuts* quick = shortcuts(tensor);
  if (quick == nullptr)
    increment_version_(nb::make_tuple(tensor));
  else if (!quick->is_inference(cpp_tensor(tensor)))
    quick->bump_version(cpp_tensor(tensor));
}

Array Torch::empty_like(const Array& like, bool same_layout) const {
  // Naming the format takes torch half as long again.
  return read_new(
      like.contiguous || same_layout
          ? empty_like_(like.owner)
          : empty_like_(like.owner, "memory_format"_a = module_.attr("contiguous_format")));
}

Array Torch::empty(const Array& like, const Dims& shape, DType dtype) const {
  if (dtype == like.dtype && shape == like.shape) return empty_like(like);
  const nb::object sizes = as_tuple(shape);
  return read_new(dtype == like.dtype
                      ? new_empty_(like.owner, sizes)
                      : new_empty_(like.owner, sizes, "dtype"_a = this->dtype(dtype)));
}

Array Torch::read_new(const nb::object& tensor) const {
  Array array;
  if (!read_memory(tensor, array) || !array.on_gpu)
    reject("torch allocated an output that has no GPU memory");
  return array;
}

Array TorchArrays::copy(const Array& array, const Array* model) const {
  Array copy = model != nullptr ? empty_like(*model, true) : empty_like(array);
  copy.owner.attr("copy_")(array.owner.attr("detach")());
  return copy;
}

void TorchArrays::launch(Call& call, const Array& like) const {
  const std::size_t bytes = workspace_bytes_of(call);
  // Torch reuses this memory only in stream order.
  std::optional<Array> room;
  if (bytes > 0) room = torch.empty(like, {bytes}, DType::uint8);
  const Engine& engine = current_engine();
  Stream stream = torch.current_stream(like.device);
  without_gil([&] { call.run(engine, stream, {room ? room->data : nullptr, bytes}); });
}

bool is_numpy_scalar(nb::handle object) {
  if (!may_be_array(object) || nb::hasattr(object.type(), "__len__")) return false;
  const nb::handle numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
  return numpy.is_valid() && !numpy.is_none() && nb::isinstance(object, numpy.attr("generic"));
}

}  // namespace fusejit::python
