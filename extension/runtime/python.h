/// What the parts of an extension's runtime share. The runtime is compiled once, on the user's
/// machine, and linked into each extension.
#ifndef FUSEJIT_RUNTIME_PYTHON_H
#define FUSEJIT_RUNTIME_PYTHON_H

#include <cstdint>

#include <Python.h>
#include <fusejit/aten/call.h>

namespace fusejit::python {

/// Rises whenever Python has run, and so may have changed a tensor's layout.
extern std::uint64_t epoch;

/// These are never released, because statics outlive the interpreter. `name` is a string literal.
PyObject* interned(const char* name);
PyObject* torch_function(const char* name);

Object attribute(const Object& object, const char* name);
Object call(PyObject* callable, Arguments arguments, Arguments more = {});
std::int64_t to_integer(const Object& object);
std::string to_text(const Object& object);
bool is_true(const Object& object);

PyObject* dtype_object(aten::ScalarType type);
/// Undefined for a type that the headers lack.
aten::ScalarType scalar_type_of(PyObject* dtype);

}  // namespace fusejit::python

#endif
