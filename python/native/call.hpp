/// The glue between Python and every built-in op.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>

#include <nanobind/stl/string_view.h>

#include "native/array.hpp"

namespace fusejit::python {

using MaybeArray = std::optional<Array>;

inline nb::object owner_of(const MaybeArray& array) { return array ? array->owner : nb::none(); }

/// Who makes a call, and so what it declines. _run.py has the same numbers.
enum class Caller : std::uint8_t {
  user,        ///< Declines whatever torch has to see: gradients, tracing and tensor subclasses.
  autograd,    ///< The same but for gradients, which it attaches afterwards.
  dispatcher,  ///< Has seen all of those.
};

/// One call of an op: it reads the arguments, makes the outputs and launches on torch's stream.
/// It always declines what the C++ op has no words for, such as CPU tensors.
class Call {
 public:
  Call(const Torch& torch, Caller caller) : torch_(torch), caller_(caller) {}

  bool read(nb::handle object, Array& array) {
    const bool allowed =
        caller_ == Caller::dispatcher ? torch_.is_tensor(object) : torch_.is_plain_tensor(object);
    if (!allowed || !torch_.read(object, array)) return false;
    if (device_ == current_device) device_ = array.device;
    return array.on_gpu && array.typed && array.shaped;
  }

  bool read(nb::handle object, MaybeArray& array) {
    return object.is_none() || read(object, array.emplace());
  }

  bool read(nb::handle object, std::optional<DType>& dtype) {
    return object.is_none() || (dtype = torch_.dtype_of(object)).has_value();
  }

  template <class Scalar>
  bool read(nb::handle object, Scalar& value) {
    // A symbolic number must reach the dispatcher as it is.
    const bool is_number = PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr());
    return nb::try_cast(object, value, /*convert=*/is_number);
  }

  /// The output that the caller gave, or else a new one.
  const Array& output(MaybeArray& given, const Array& like) {
    if (!given) return given.emplace(torch_.empty_like(like));
    overwrites(*given);
    return *given;
  }

  const Array& output(MaybeArray& given, const Array& like, const Dims& shape, DType dtype) {
    if (!given && (shape != like.shape || dtype != like.dtype))
      return given.emplace(torch_.empty(like, shape, dtype));
    return output(given, like);
  }

  Array sequence_like(const Array& like) const { return torch_.empty_in_layout_of(like); }

  /// Replaces an input by a copy.
  void make_contiguous(Array& array) const { array = torch_.contiguous(array); }

  void overwrites(const Array& array) { overwritten_.at(overwritten_count_++) = array.owner; }

  /// Memory that lasts as long as the call. Torch then reuses it only in stream order.
  Workspace workspace(const Array& like, std::size_t bytes) {
    if (bytes == 0) return {};
    workspace_ = torch_.empty(like, {bytes}, DType::uint8);
    return {workspace_->data, bytes};
  }

  /// Runs `op(engine, stream)`.
  template <class Op>
  void launch(Op op) const {
    const Engine& engine = current_engine();
    Stream stream = torch_.current_stream(device_);
    without_gil([&] { op(engine, stream); });
    for (std::size_t i = 0; i < overwritten_count_; ++i) torch_.mark_changed(overwritten_[i]);
  }

 private:
  const Torch& torch_;
  Caller caller_;
  int device_ = current_device;
  MaybeArray workspace_;
  std::array<nb::handle, 4> overwritten_;
  std::size_t overwritten_count_ = 0;
};

/// Makes `op` the function `name(caller, arguments)`, which returns NotImplemented to decline.
template <class... Args>
void def_op(nb::module_& module, const char* name, nb::object (*op)(Call&, Args...)) {
  static_assert(sizeof...(Args) <= Torch::max_arguments);
  module.def(name, [op](std::uint8_t number, const nb::tuple& given) -> nb::object {
    const auto caller = static_cast<Caller>(number);
    const Torch* torch = Torch::get();
    if (torch == nullptr || given.size() != sizeof...(Args)) return nb::not_implemented();
    if (caller == Caller::user && torch->any_needs_gradient(given)) return nb::not_implemented();
    if (caller != Caller::dispatcher && torch->is_watched()) return nb::not_implemented();
    Call call(*torch, caller);
    std::tuple<std::remove_cvref_t<Args>...> arguments;
    return std::apply(
        [&](auto&... argument) -> nb::object {
          Py_ssize_t index = 0;
          if (!(call.read(PyTuple_GetItem(given.ptr(), index++), argument) && ...))
            return nb::not_implemented();
          return op(call, argument...);
        },
        arguments);
  });
}

}  // namespace fusejit::python
