/// Reading the arrays of torch, CuPy and other libraries, without linking to any of them.
#pragma once

#include <optional>
#include <vector>

#include "extension/runtime/dlpack.hpp"
#include "fusejit/tensor.hpp"
#include "native/module.hpp"

namespace fusejit::python {

/// A view of a Python array. As a Tensor it is whole only if it is `typed` and `shaped`.
struct Array : Tensor {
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

  static constexpr std::size_t max_arguments = 32;

  /// Whether a tensor among a call's arguments needs a gradient.
  bool any_needs_gradient(const nb::tuple& objects) const;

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

  /// New contiguous tensors, on the device of `like`.
  Array empty_like(const Array& like) const;
  Array empty(const Array& like, const Dims& shape, DType dtype) const;

  Array contiguous(const Array& array) const { return read_new(array.owner.attr("contiguous")()); }

  /// Without gaps, and with its dimensions in the same order in memory.
  Array empty_in_layout_of(const Array& like) const;

 private:
  explicit Torch(nb::handle module);

  bool is_traced_before_dispatch() const;
  bool read_memory(nb::handle tensor, Array& array) const;
  static bool has_storage(nb::handle tensor, const Array& array);
  void read_attributes(nb::handle tensor, Array& array) const;
  Array read_new(const nb::object& tensor) const;

  nb::handle module_;
  nb::object tensor_type_, parameter_type_;
  nb::object is_grad_enabled_, count_modes_, count_function_modes_, is_key_on_, pre_dispatch_key_;
  nb::object is_tracing_, increment_version_, empty_like_;
  nb::object forward_ad_, python_dispatch_;
  nb::object is_neg_;
  nb::object any_requires_grad_;                   ///< None in the oldest torch.
  nb::object current_level_, in_mode_;             ///< Names, interned.
  std::vector<nb::object> dtypes_;                 ///< In the order of DType.
  const dlpack::ExchangeApi* exchange_ = nullptr;  ///< From torch 2.10 on.
};

}  // namespace fusejit::python
