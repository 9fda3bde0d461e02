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

  nb::object owner;  ///< Keeps the memory alive.
  bool on_gpu = false;
  bool typed = false;   ///< Its elements are of a DType.
  bool shaped = false;  ///< Dims can hold its shape.
  bool contiguous = false;
  bool empty = false;
  bool read_only = false;
  bool is_copy = false;  ///< Its library exported a copy, in place of the array itself.
};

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

/// Runs a call that has all of its arguments, on torch's stream for the device of `like`.
void launch_on_torch(const Torch& torch, Call& call, const Array& like);

}  // namespace fusejit::python
