// Values on their way to and from Python.
#include <map>

#include <fusejit/aten/convert.h>

#include "python.h"

namespace fusejit::python {
namespace {

bool is_instance(PyObject* object, const char* torch_type) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(torch_function(torch_type)));
}

/// Whether the last conversion raised, which is then forgotten.
bool raised() {
  const bool did = PyErr_Occurred() != nullptr;
  PyErr_Clear();
  return did;
}

template <class T>
Object or_none(const std::optional<T>& value) {
  return value ? Argument(*value).object : Object::borrow(Py_None);
}

/// An int for anything with __index__, and when `loose`, for any number but a float.
Object as_int(PyObject* from, bool loose) {
  if (PyFloat_Check(from)) return {};
  PyObject* number = PyNumber_Index(from);
  if (raised() && loose && PyNumber_Check(from) != 0) number = PyNumber_Long(from);
  return raised() || number == nullptr ? Object() : Object::steal(number);
}

}  // namespace

Argument::Argument(Object value) : object(std::move(value)) {}
Argument::Argument(std::nullopt_t) : object(Object::borrow(Py_None)) {}
Argument::Argument(bool value) : object(Object::borrow(value ? Py_True : Py_False)) {}
Argument::Argument(std::int64_t value) : object(Object::steal(PyLong_FromLongLong(value))) {}
Argument::Argument(double value) : object(Object::steal(PyFloat_FromDouble(value))) {}
Argument::Argument(aten::ScalarType type) : object(Object::borrow(dtype_object(type))) {}
Argument::Argument(const std::optional<std::int64_t>& value) : object(or_none(value)) {}
Argument::Argument(const std::optional<aten::Scalar>& value) : object(or_none(value)) {}
Argument::Argument(const std::optional<aten::Tensor>& tensor) : object(or_none(tensor)) {}
Argument::Argument(const std::optional<aten::ScalarType>& type) : object(or_none(type)) {}
Argument::Argument(const std::optional<aten::Device>& device) : object(or_none(device)) {}
Argument::Argument(const std::optional<aten::MemoryFormat>& format) : object(or_none(format)) {}

Argument::Argument(const char* keyword, Argument&& value)
    : object(std::move(value.object)), keyword(keyword) {}

Argument::Argument(std::string_view text)
    : object(Object::steal(
          PyUnicode_FromStringAndSize(text.data(), static_cast<Py_ssize_t>(text.size())))) {}

Argument::Argument(const aten::Scalar& value)
    : Argument(value.isFloatingPoint()         ? Argument(value.toDouble())
               : value.type() == aten::kBool   ? Argument(value.toBool())
               : value.type() == aten::kUInt64 ? Argument(from_unsigned(value.to<std::uint64_t>()))
                                               : Argument(value.toLong())) {}

Argument::Argument(const aten::Tensor& tensor)
    : object(tensor.defined() ? tensor.object() : Object::borrow(Py_None)) {}

Argument::Argument(aten::IntArrayRef values)
    : object(Object::steal(PyTuple_New(static_cast<Py_ssize_t>(values.size())))) {
  for (const std::int64_t& value : values)
    PyTuple_SetItem(object.get(), &value - values.begin(), Argument(value).object.release());
}

Argument::Argument(aten::TensorList tensors)
    : object(Object::steal(PyTuple_New(static_cast<Py_ssize_t>(tensors.size())))) {
  for (const aten::Tensor& tensor : tensors)
    PyTuple_SetItem(object.get(), &tensor - tensors.begin(), Argument(tensor).object.release());
}

Argument::Argument(aten::Device device) {
  static auto& devices = *new std::map<std::pair<aten::DeviceType, int>, Object>;
  object = devices[{device.type(), device.index()}];
  if (object.get() == nullptr)
    object = devices[{device.type(), device.index()}] =
        call("device", {std::string_view(device.str())});
}

Argument::Argument(aten::MemoryFormat format) {
  static constexpr std::array names{"contiguous_format", "preserve_format", "channels_last",
                                    "channels_last_3d"};
  object = Object::borrow(torch_function(names.at(static_cast<std::size_t>(format))));
}

Object from_unsigned(unsigned long long value) {
  return Object::steal(PyLong_FromUnsignedLongLong(value));
}

Object list_of(const std::vector<Object>& items) {
  Object list = Object::steal(PyList_New(static_cast<Py_ssize_t>(items.size())));
  for (const Object& item : items)
    PyList_SetItem(list.get(), &item - items.data(), Object(item).release());
  return list;
}

Object tuple_of(const std::vector<Object>& items) {
  return Object::steal(PyList_AsTuple(list_of(items).get()));
}

bool is_none(PyObject* object) { return object == Py_None; }
bool is_tuple(PyObject* object) { return PyTuple_Check(object); }
bool is_text(PyObject* object) { return PyUnicode_Check(object) || PyBytes_Check(object); }

bool load(PyObject* from, bool loose, bool& to) {
  const std::string_view type = Py_TYPE(from)->tp_name;
  if (!loose && type != "bool" && type != "numpy.bool" && type != "numpy.bool_") return false;
  const PyNumberMethods* number = Py_TYPE(from)->tp_as_number;
  if (from != Py_None && (number == nullptr || number->nb_bool == nullptr)) return false;
  to = PyObject_IsTrue(from) == 1;
  return !raised();
}

bool load(PyObject* from, bool loose, long long& to) {
  const Object number = as_int(from, loose);
  if (number.get() == nullptr) return false;
  to = PyLong_AsLongLong(number.get());
  return !raised();
}

bool load(PyObject* from, bool loose, unsigned long long& to) {
  const Object number = loose || PyLong_Check(from) ? as_int(from, loose) : Object();
  if (number.get() == nullptr) return false;
  to = PyLong_AsUnsignedLongLong(number.get());
  return !raised();
}

bool load(PyObject* from, bool loose, double& to) {
  if constexpr (FUSEJIT_INTS_ARE_FLOATS) loose = loose || PyLong_Check(from);
  if (!loose && !PyFloat_Check(from)) return false;
  to = PyFloat_AsDouble(from);
  return !raised();
}

bool load(PyObject* from, bool /*loose*/, std::string& to) {
  Py_ssize_t size = 0;
  const char* text = nullptr;
  if (PyUnicode_Check(from)) {
    text = PyUnicode_AsUTF8AndSize(from, &size);
  } else if (PyBytes_Check(from)) {
    text = PyBytes_AsString(from);
    size = PyBytes_Size(from);
  } else if (PyByteArray_Check(from)) {
    text = PyByteArray_AsString(from);
    size = PyByteArray_Size(from);
  }
  if (raised() || text == nullptr) return false;
  to.assign(text, static_cast<std::size_t>(size));
  return true;
}

bool load(PyObject* from, bool /*loose*/, aten::Tensor& to) {
  if (!is_instance(from, "TensorBase")) return false;
  to = aten::Tensor(Object::borrow(from));
  return true;
}

bool load(PyObject* from, bool /*loose*/, aten::ScalarType& to) {
  to = scalar_type_of(from);
  return to != aten::ScalarType::Undefined;
}

bool load(PyObject* from, bool /*loose*/, aten::Device& to) {
  if (!is_instance(from, "device")) return false;
  to = aten::Device(to_text(Object::borrow(from)));
  return true;
}

bool load(PyObject* from, bool /*loose*/, aten::Scalar& to) {
  if (PyBool_Check(from)) {
    to = from == Py_True;
  } else if (PyLong_Check(from)) {
    to = to_integer(Object::borrow(from));
  } else if (PyFloat_Check(from)) {
    to = PyFloat_AsDouble(from);
  } else {
    return false;
  }
  return true;
}

bool load_items(PyObject* from, bool loose, std::vector<Object>& to) {
  const bool iterable = PyIter_Check(from) != 0 || PyAnySet_Check(from) || PyDictKeys_Check(from) ||
                        PyDictValues_Check(from);
  if (PySequence_Check(from) == 0 && !(loose && iterable)) return false;
  const Object items = Object::steal(PySequence_Tuple(from));
  for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i)
    to.push_back(Object::borrow(PyTuple_GetItem(items.get(), i)));
  return true;
}

bool Convert<aten::IntArrayRef>::load(PyObject* from, bool /*loose*/) {
  std::vector<Object> items;
  if (!(PyTuple_Check(from) || PyList_Check(from)) || !load_items(from, false, items)) return false;
  for (const Object& item : items) {
    if (!PyLong_Check(item.get()) && !is_instance(item.get(), "TensorBase")) return false;
    numbers.push_back(PyLong_Check(item.get()) ? to_integer(item)
                                               : aten::Tensor(item).item().toLong());
  }
  value = numbers;
  return true;
}

Object Convert<aten::IntArrayRef>::cast(aten::IntArrayRef result) {
  return Argument(result).object;
}

}  // namespace fusejit::python
