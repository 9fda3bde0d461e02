/// Reading the arrays of torch, CuPy and other libraries, without linking to any of them.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "extension/runtime/dlpack.hpp"
#include "fusejit/tensor.hpp"
#include "native/module.hpp"
#include "ops/core/call.hpp"

namespace fusejit::python {

/// A view of a Python array. As a Tensor it is whole only if it is `typed` and `shaped`.
struct Array : Tensor {
  Array() {}  // NOLINT: with a default one, containers would first clear it.

  void adopt(const dlpack::Tensor& view);

  /// Null if a kernel may write it.
  const char* why_unwritable() const;

  nb::object owner;  ///< Keeps the memory alive.
  bool on_gpu = false;
  bool typed = false;   ///< Its elements are of a DType.
  bool shaped = false;  ///< Dims can hold its shape.
  bool contiguous = false;
  bool empty = false;
  bool read_only = false;
  bool is_copy = false;       ///< Its library exported a copy, in place of the array itself.
  bool is_immutable = false;  ///< Its library takes its values to stay as they are.
};

inline bool is_gpu(dlpack::DeviceType type) {
  return type == dlpack::DeviceType::cuda || type == dlpack::DeviceType::cuda_managed;
}

/// Whether it could be an array. It saves plain numbers a failed attribute lookup.
inline bool may_be_array(nb::handle object) {
  return !object.is_none() && !PyLong_CheckExact(object.ptr()) && !PyFloat_CheckExact(object.ptr());
}

bool is_numpy_scalar(nb::handle object);

/// From NumPy 2.6 on its scalars have DLPack too, but they count as numbers.
inline bool has_dlpack(nb::handle object) {
  return may_be_array(object) && nb::hasattr(object, "__dlpack_device__") &&
         !is_numpy_scalar(object);
}

/// As torch, NumPy and JAX all spell it, such as "bfloat16".
const char* usual_name(DType dtype);

/// Of any library's dtype or scalar type, or of a name.
std::optional<DType> dtype_named(nb::handle object);

nb::object as_tuple(const Dims& sizes);

/// Of a call that has all of its arguments.
inline std::size_t workspace_bytes_of(Call& call) {
  if (call.op().workspace) call.check();
  return call.workspace_bytes();
}

/// Reads an object that has `__dlpack__`, whose library then orders its work before `stream`.
Array read_dlpack(nb::handle object, Stream stream);

/// The torch that the process has imported.
class Torch {
 public:
  /// Null until something else imports it.
  static const Torch* get();

  bool is_tensor(nb::handle object) const;

  /// Whether it is a Tensor or Parameter itself. A subclass may have no memory, as a FakeTensor
  /// has none, or may want to see the ops that are called on it.
  bool is_plain_tensor(nb::handle object) const;

  bool needs_gradient(nb::handle tensor) const;

  /// Whether a tracer, a dispatch mode or forward-mode autograd is active, and so would miss a bare
  /// launch.
  bool is_watched() const;

  /// False if its values are not simply those in its memory, as for sparse and fake tensors.
  bool read(nb::handle tensor, Array& array) const;

  /// Of an object such as torch.float32.
  std::optional<DType> dtype_of(nb::handle object) const;

  Stream current_stream(int device) const;

  /// Tells autograd, which may have saved the old values.
  void mark_changed(nb::handle tensor) const;

  nb::handle dtype(DType dtype) const { return dtypes_.at(static_cast<std::size_t>(dtype)); }

  /// New tensors on the device of `like`. They are contiguous, or else without gaps and with their
  /// dimensions in the same order in memory.
  Array empty_like(const Array& like, bool same_layout = false) const;
  Array empty(const Array& like, const Dims& shape, DType dtype) const;

 private:
  /// Torch's C++ functions for what each call asks of each tensor and of the thread. Through Python
  /// those take a fifth of the call.
  struct Shortcuts {
    bool (*is_neg)(const void* tensor);
    bool (*is_inference)(const void* tensor);
    void (*bump_version)(const void* tensor);
    bool (*requires_grad)(const void* implementation);
    bool (*is_grad_enabled)();
    std::int64_t (*count_modes)();
    const std::shared_ptr<void>& (*tracing_state)();
    bool (*is_key_on)(std::uint16_t key);
    std::uint16_t pre_dispatch_key;
  };

  explicit Torch(nb::handle module);

  /// Null in a process's first calls, and for a torch that does not keep an at::Tensor at the start
  /// of each of its Python objects.
  const Shortcuts* shortcuts(nb::handle tensor) const;
  bool is_traced_before_dispatch() const;
  bool read_memory(nb::handle tensor, Array& array) const;
  static bool has_storage(nb::handle tensor, const Array& array);
  void read_attributes(nb::handle tensor, Array& array) const;
  Array read_new(const nb::object& tensor) const;

  nb::handle module_;
  nb::object core_ = module_.attr("_C");
  nb::object tensor_type_ = module_.attr("Tensor");
  nb::object parameter_type_ = module_.attr("nn").attr("Parameter");
  nb::object is_grad_enabled_ = module_.attr("is_grad_enabled");
  nb::object count_modes_ = core_.attr("_len_torch_dispatch_stack");
  nb::object count_function_modes_ = core_.attr("_len_torch_function_stack");
  nb::object is_key_on_ = core_.attr("_dispatch_tls_is_dispatch_key_included");
  nb::object pre_dispatch_key_ = core_.attr("DispatchKey").attr("PreDispatch");
  nb::object is_tracing_ = nb::getattr(core_, "_is_tracing", nb::none());
  nb::object increment_version_ = core_.attr("_increment_version");
  nb::object empty_like_ = module_.attr("empty_like");
  nb::object new_empty_ = tensor_type_.attr("new_empty");
  nb::object forward_ad_ = module_.attr("autograd").attr("forward_ad");
  nb::object python_dispatch_ = module_.attr("utils").attr("_python_dispatch");
  nb::object current_level_ = nb::steal(PyUnicode_InternFromString("_current_level"));
  nb::object in_mode_ = nb::steal(PyUnicode_InternFromString("_is_in_torch_dispatch_mode"));
  std::vector<nb::object> dtypes_;                 ///< In the order of DType.
  const dlpack::ExchangeApi* exchange_ = nullptr;  ///< From torch 2.10 on.
  mutable std::optional<const Shortcuts*> shortcuts_;
  mutable int questions_ = 0;
};

/// Who makes a call, and so what it declines. library/_dispatch.py has the same numbers.
enum class Caller : std::uint8_t {
  user,        ///< Declines whatever torch has to see: gradients, tracing and tensor subclasses.
  autograd,    ///< The same but for gradients, which it attaches afterwards.
  dispatcher,  ///< Has seen all of those.
};

/// The arrays of one call, when they are torch's. Ops and fused functions are written over this and
/// ForeignArrays alike.
struct TorchArrays {
  /// False if the call needs torch, as it does for CPU tensors.
  bool read(nb::handle object, std::string_view /*name*/, Array& array) const {
    return (caller == Caller::dispatcher ? torch.is_tensor(object)
                                         : torch.is_plain_tensor(object)) &&
           (caller != Caller::user || !torch.needs_gradient(object)) && torch.read(object, array) &&
           array.on_gpu && array.typed && array.shaped;
  }
  void check_writable(const Array& /*array*/, std::string_view /*name*/) const {}
  std::optional<DType> dtype_of(nb::handle object) const { return torch.dtype_of(object); }
  static nb::handle as_option(nb::handle object) { return object; }

  /// The result of a call that cannot take an argument.
  static nb::object decline(nb::handle /*object*/, std::string_view /*name*/) {
    return nb::not_implemented();
  }

  Array empty(const Array& like, const Dims& shape, DType dtype) const {
    return torch.empty(like, shape, dtype);
  }
  Array empty_like(const Array& like, bool same_layout = false) const {
    return torch.empty_like(like, same_layout);
  }

  /// It lies in memory as the model does, or else is contiguous.
  Array copy(const Array& array, const Array* model) const;

  /// Runs a call that has all of its arguments, on the current stream of the device of `like`.
  void launch(Call& call, const Array& like) const;
  void mark_changed(nb::handle tensor) const { torch.mark_changed(tensor); }

  const Torch& torch;
  Caller caller;
};

}  // namespace fusejit::python
