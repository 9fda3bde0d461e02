// References, exceptions and calls.
#include "python.h"

#include <array>
#include <unordered_map>
#include <utility>

namespace fusejit::python {

std::uint64_t epoch = 1;

Object::Object(const Object& other) : object_(other.object_) { Py_XINCREF(object_); }
Object::Object(Object&& other) noexcept : object_(other.release()) {}

Object& Object::operator=(Object other) noexcept {
  std::swap(object_, other.object_);
  return *this;
}

// A static tensor is destroyed after the interpreter, and a thread_local one without the GIL.
Object::~Object() {
  if (object_ != nullptr && Py_IsInitialized() != 0 && PyGILState_Check() != 0) Py_DECREF(object_);
}

Object Object::steal(PyObject* object) {
  if (object == nullptr) throw aten::Error();
  Object result;
  result.object_ = object;
  return result;
}

Object Object::borrow(PyObject* object) {
  Py_XINCREF(object);
  return steal(object);
}

PyObject* Object::release() { return std::exchange(object_, nullptr); }

PyObject* interned(const char* name) {
  static auto& names = *new std::unordered_map<const char*, PyObject*>;
  PyObject*& text = names[name];
  if (text == nullptr) text = Object::steal(PyUnicode_InternFromString(name)).release();
  return text;
}

PyObject* torch_function(const char* name) {
  static auto& functions = *new std::unordered_map<const char*, PyObject*>;
  if (const auto known = functions.find(name); known != functions.end()) return known->second;
  const Object torch = Object::steal(PyImport_ImportModule("torch"));
  const Object core = attribute(torch, "_C");
  for (const Object& place :
       {attribute(core, "_VariableFunctions"), attribute(core, "_nn"), core}) {
    if (PyObject_HasAttrString(place.get(), name) != 0)
      return functions[name] = attribute(place, name).release();
  }
  return functions[name] = attribute(torch, name).release();
}

Object attribute(const Object& object, const char* name) {
  return Object::steal(PyObject_GetAttr(object.get(), interned(name)));
}

Object call(PyObject* callable, Arguments arguments, Arguments more) {
  std::array<PyObject*, 16> values{}, keywords{};
  std::size_t count = 0, keyword_count = 0;
  for (const Arguments& list : {arguments, more}) {
    for (const Argument& argument : list) {
      if (argument.keyword != nullptr && argument.object.get() == Py_None) continue;
      if (argument.keyword != nullptr) keywords.at(keyword_count++) = interned(argument.keyword);
      values.at(count++) = argument.object.get();
    }
  }
  Object names;
  if (keyword_count > 0) names = Object::steal(PyTuple_New(static_cast<Py_ssize_t>(keyword_count)));
  for (std::size_t i = 0; i < keyword_count; ++i)
    PyTuple_SetItem(names.get(), static_cast<Py_ssize_t>(i), Object::borrow(keywords[i]).release());
  PyObject* result =
      PyObject_Vectorcall(callable, values.data(), count - keyword_count, names.get());
  ++epoch;
  return Object::steal(result);
}

Object call(const char* function, Arguments arguments) {
  return call(torch_function(function), arguments);
}

Object call_method(const char* method, Arguments arguments) {
  TORCH_CHECK(arguments.begin()->object.get() != Py_None, "Expected a proper Tensor but got None ",
              "(or an undefined Tensor in C++) for ", method);
  // The base class's, so that a subclass cannot override it.
  return call(attribute(Object::borrow(torch_function("TensorBase")), method).get(), arguments);
}

std::int64_t to_integer(const Object& object) {
  const std::int64_t value = PyLong_AsLongLong(object.get());
  if (value == -1 && PyErr_Occurred() != nullptr) throw aten::Error();
  return value;
}

std::string to_text(const Object& object) {
  const Object text = Object::steal(PyObject_Str(object.get()));
  return PyBytes_AsString(
      Object::steal(PyUnicode_AsEncodedString(text.get(), "utf-8", "backslashreplace")).get());
}

bool is_true(const Object& object) { return object.get() == Py_True; }

}  // namespace fusejit::python

namespace fusejit::aten {

using python::Object;

Error::Error(const char* type, std::string text) : text_(std::move(text)) {
  const Object builtins = Object::steal(PyImport_ImportModule("builtins"));
  const Object message = Object::steal(PyUnicode_DecodeUTF8(
      text_.data(), static_cast<Py_ssize_t>(text_.size()), "backslashreplace"));
  exception_ = python::call(python::attribute(builtins, type).get(), {message});
}

Error::Error() {
  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  exception_ = Object::steal(value);
  text_ = python::to_text(exception_);
}

Error::Error(const Error&) = default;
Error::~Error() = default;

void Error::raise() const {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception_.get())), exception_.get());
}

std::string str() { return {}; }
std::string str(const char* text) { return text; }

void throw_error(const char* type, const std::string& text, const char* otherwise) {
  throw Error(type, text.empty() ? otherwise : text);
}

void Failure::operator&(std::ostream& text) const {
  throw Error("RuntimeError", static_cast<std::ostringstream&>(text).str());
}

void emit_warning(const std::string& text) {
  if (PyErr_WarnEx(PyExc_UserWarning, text.c_str(), 1) != 0) throw Error();
  ++python::epoch;
}

}  // namespace fusejit::aten
