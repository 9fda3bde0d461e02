// Element types, devices, scalars and TensorOptions.
#include <array>
#include <cmath>

#include <fusejit/aten/dispatch.h>

#include "python.h"

namespace fusejit::python {

PyObject* dtype_object(aten::ScalarType type) {
  switch (type) {
#define FUSEJIT_ROW(name, number, Type, python_name, code) \
  case aten::ScalarType::name:                             \
    return torch_function(#python_name);
    FUSEJIT_SCALAR_TYPES(FUSEJIT_ROW)
#undef FUSEJIT_ROW
    default:
      AT_ERROR("there is no dtype numbered ", static_cast<int>(type));
  }
}

aten::ScalarType scalar_type_of(PyObject* dtype) {
#define FUSEJIT_ROW(name, ...) \
  if (dtype == dtype_object(aten::k##name)) return aten::k##name;
  FUSEJIT_SCALAR_TYPES(FUSEJIT_ROW)
#undef FUSEJIT_ROW
  return aten::ScalarType::Undefined;
}

}  // namespace fusejit::python

namespace fusejit::aten {

const char* toString(ScalarType type) {
#define FUSEJIT_ROW(name, ...) \
  if (type == k##name) return #name;
  FUSEJIT_SCALAR_TYPES(FUSEJIT_ROW)
#undef FUSEJIT_ROW
  return "UNKNOWN_SCALAR";
}

std::size_t elementSize(ScalarType type) {
#define FUSEJIT_ROW(name, number, Type, ...) \
  if (type == k##name) return sizeof(Type);
  FUSEJIT_SCALAR_TYPES(FUSEJIT_ROW)
#undef FUSEJIT_ROW
  AT_ERROR("Unknown ScalarType");
}

bool isFloatingType(ScalarType type) {
  return type == kFloat || type == kDouble || type == kHalf || type == kBFloat16 ||
         type == kFloat8_e4m3fn || type == kFloat8_e5m2;
}

std::ostream& operator<<(std::ostream& out, ScalarType type) { return out << toString(type); }

void throw_not_dispatched(const std::string& name, ScalarType type) {
  throw Error("NotImplementedError", str('"', name, "\" not implemented for '", type, "'"));
}

std::string_view TypeMeta::name() const {
  static constexpr std::array<std::pair<ScalarType, const char*>, 10> names{
      {{kByte, "unsigned char"},
       {kChar, "signed char"},
       {kShort, "short int"},
       {kInt, "int"},
       {kLong, "long int"},
       {kHalf, "c10::Half"},
       {kFloat, "float"},
       {kDouble, "double"},
       {kBool, "bool"},
       {kBFloat16, "c10::BFloat16"}}};
  for (const auto& [type, name] : names) {
    if (type == type_) return name;
  }
  return toString(type_);
}

std::ostream& operator<<(std::ostream& out, DeviceType type) { return out << Device(type); }

Device::Device(const std::string& name) : type_(kCPU), index_(-1) {
  const python::Object device = python::call("device", {std::string_view(name)});
  const std::string type = python::to_text(python::attribute(device, "type"));
  TORCH_CHECK(type == "cpu" || type == "cuda" || type == "meta", "the device ", name,
              " needs torch's own build; pass routes=\"torch\"");
  if (type != "cpu") type_ = type == "cuda" ? kCUDA : kMeta;
  const python::Object index = python::attribute(device, "index");
  if (index.get() != Py_None) index_ = static_cast<DeviceIndex>(python::to_integer(index));
}

std::string Device::str() const {
  const std::string type = is_cpu() ? "cpu" : is_cuda() ? "cuda" : "meta";
  return has_index() ? type + ':' + std::to_string(index_) : type;
}

void Scalar::check_range(double lowest, double highest, ScalarType type) const {
  double value = isFloatingPoint() ? real_ : static_cast<double>(integer_);
  if (kind_ == kUInt64) value += 0x1p64;
  if (!isFloatingPoint() && lowest == 0) lowest = -highest;  // Unsigned types may wrap around.
  TORCH_CHECK(std::isfinite(value) ? value >= lowest && value <= highest : isFloatingType(type),
              "value cannot be converted to type ", TypeMeta(type), " without overflow");
}

int Scalar::toInt() const { return to<int>(); }
std::int64_t Scalar::toLong() const { return to<std::int64_t>(); }
float Scalar::toFloat() const { return to<float>(); }
double Scalar::toDouble() const { return to<double>(); }

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FUSEJIT_SETTER(name, Type, parameter, member)       \
  TensorOptions TensorOptions::name(Type parameter) const { \
    TensorOptions changed = *this;                          \
    changed.member = parameter;                             \
    return changed;                                         \
  }
FUSEJIT_SETTER(dtype, optional<ScalarType>, type, dtype_)
FUSEJIT_SETTER(device, Device, device, device_)
FUSEJIT_SETTER(requires_grad, bool, wanted, requires_grad_)
FUSEJIT_SETTER(pinned_memory, bool, wanted, pinned_)
FUSEJIT_SETTER(memory_format, MemoryFormat, format, memory_format_)
#undef FUSEJIT_SETTER
// NOLINTEND(bugprone-macro-parentheses)

TypeMeta TensorOptions::dtype() const {
  return TypeMeta(dtype_ ? *dtype_
                         : python::scalar_type_of(python::call("get_default_dtype", {}).get()));
}

Device TensorOptions::device() const { return device_.value_or(kCPU); }

std::ostream& operator<<(std::ostream& out, const TensorOptions& options) {
  return out << "TensorOptions(dtype=" << options.dtype() << ", device=" << options.device() << ')';
}

}  // namespace fusejit::aten
