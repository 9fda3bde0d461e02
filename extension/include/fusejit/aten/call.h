/// Calling Python's torch, which does all of ATen's work for an extension.
#ifndef FUSEJIT_ATEN_CALL_H
#define FUSEJIT_ATEN_CALL_H

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include <fusejit/aten/array_ref.h>
#include <fusejit/aten/object.h>
#include <fusejit/aten/options.h>

namespace fusejit::python {

/// A value on its way to Python. The constructors are not templates, so that the many inline
/// functions which use them cost nothing until they are called.
struct Argument {
  Argument(Object value);
  Argument(std::nullopt_t);
  Argument(bool value);
  Argument(std::int64_t value);
  Argument(double value);
  Argument(std::string_view text);
  Argument(const aten::Scalar& value);
  Argument(const aten::Tensor& tensor);
  Argument(aten::IntArrayRef values);
  Argument(aten::TensorList tensors);
  Argument(aten::ScalarType type);
  Argument(aten::Device device);
  Argument(aten::MemoryFormat format);
  Argument(const std::optional<std::int64_t>& value);
  Argument(const std::optional<aten::Scalar>& value);
  Argument(const std::optional<aten::Tensor>& tensor);
  Argument(const std::optional<aten::ScalarType>& type);
  Argument(const std::optional<aten::Device>& device);
  Argument(const std::optional<aten::MemoryFormat>& format);
  Argument(const char*) = delete;  // It would become a bool.

  /// Passed by keyword, or not at all if it is None.
  Argument(const char* keyword, Argument&& value);

  Object object;
  const char* keyword = nullptr;
};

using Arguments = std::initializer_list<Argument>;

/// The names must be string literals, since lookups are remembered by address.
Object call(const char* function, Arguments arguments);
Object call_method(const char* method, Arguments arguments);

}  // namespace fusejit::python

#endif
