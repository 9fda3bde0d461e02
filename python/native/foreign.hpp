/// Calls on the arrays of CuPy, JAX and other libraries than torch.
#pragma once

#include "native/array.hpp"

namespace fusejit::python {

/// An array's library, as _runtime/arrays.py knows it.
class ArrayLibrary {
 public:
  explicit ArrayLibrary(nb::handle array);

  /// The stream that it now works on, if it tells.
  std::optional<Stream> stream(int device) const;

  /// Its earlier work on the array is ordered before `stream`.
  Array read(nb::handle array, Stream stream) const;

  nb::object python;
};

/// The arrays of one call, with the members of TorchArrays. The first that it reads gives the
/// library, the device and the stream.
class ForeignArrays {
 public:
  /// What to do with an array that is on no GPU.
  enum class Elsewhere : std::uint8_t { refuse, decline };

  /// Errors begin with `op`.
  explicit ForeignArrays(std::string_view op, Elsewhere elsewhere = Elsewhere::refuse)
      : op_(op), elsewhere_(elsewhere) {}

  /// False if it is no array, or is declined. Throws for one that the call cannot take.
  bool read(nb::handle object, std::string_view name, Array& array);
  void check_writable(const Array& array, std::string_view name) const;
  static std::optional<DType> dtype_of(nb::handle object) { return dtype_named(object); }
  static nb::object as_option(nb::handle object);

  /// No dispatcher stands behind this, so it throws.
  nb::object decline(nb::handle object, std::string_view name) const;

  Array empty(const Array& like, const Dims& shape, DType dtype);
  Array empty_like(const Array& like, bool same_layout = false);
  Array copy(const Array& array, const Array* model);

  void launch(Call& call, const Array& like);
  void mark_changed(nb::handle /*array*/) const {}

 private:
  const ArrayLibrary& library() const { return library_.value(); }  // NOLINT: read() sets it.
  void hold(nb::handle object, Array& array);
  Array read_new(const nb::object& object);

  std::string_view op_;
  Elsewhere elsewhere_;
  std::optional<ArrayLibrary> library_;
  int device_ = current_device;
  std::optional<Stream> own_stream_;  ///< Without one, the launch is on the default stream.
  nb::list exports_, made_;
};

}  // namespace fusejit::python
