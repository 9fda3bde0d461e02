// Calls from Python: matching arguments to an overload, and turning exceptions into Python's.
#include <map>
#include <mutex>
#include <new>
#include <stdexcept>

#include <fusejit/aten/module.h>
#include <pthread.h>

#include "python.h"

namespace fusejit::python {
namespace {

struct Function {
  std::string name;
  std::string doc;
  std::vector<Overload> overloads;
  PyMethodDef definition;
};

/// Sets Python's exception from the one being handled, as pybind11 and torch would.
void translate(bool has_torch_errors) {
  const auto set = [&](PyObject* type, const std::exception& error) {
    PyErr_SetString(has_torch_errors ? PyExc_RuntimeError : type, error.what());
  };
  try {
    throw;
  } catch (const aten::Error& error) {
    error.raise();
  } catch (const std::bad_alloc& error) {
    set(PyExc_MemoryError, error);
  } catch (const std::out_of_range& error) {
    if constexpr (FUSEJIT_KEEPS_INDEX_ERRORS) has_torch_errors = false;
    set(PyExc_IndexError, error);
  } catch (const std::overflow_error& error) {
    set(PyExc_OverflowError, error);
  } catch (const std::exception& error) {
    const bool is_about_value = dynamic_cast<const std::invalid_argument*>(&error) != nullptr ||
                                dynamic_cast<const std::domain_error*>(&error) != nullptr ||
                                dynamic_cast<const std::length_error*>(&error) != nullptr ||
                                dynamic_cast<const std::range_error*>(&error) != nullptr;
    set(is_about_value ? PyExc_ValueError : PyExc_RuntimeError, error);
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "Caught an unknown exception!");
  }
}

/// One thread at a time runs an extension's code. With torch's build the GIL sees to that, but here
/// each call to Python's torch lets go of it.
std::unique_lock<std::recursive_mutex> take_turn() {
  static std::recursive_mutex* mutex = [] {
    // A forked child lacks the thread that may hold it.
    pthread_atfork(nullptr, nullptr, [] { mutex = new std::recursive_mutex; });
    return new std::recursive_mutex;
  }();
  std::unique_lock turn(*mutex, std::try_to_lock);
  if (!turn.owns_lock()) {
    PyThreadState* thread = PyEval_SaveThread();
    turn.lock();
    PyEval_RestoreThread(thread);
  }
  return turn;
}

/// C++ is beneath __torch_function__, so neither subclasses nor modes may see the calls made for
/// it.
class BeneathTorchFunction {
 public:
  explicit BeneathTorchFunction(const std::vector<Object>& arguments) {
    const auto may_watch = [](const Object& argument) {
      PyObject* object = argument.get();
      return PyList_Check(object) || PyTuple_Check(object);
    };
    if (std::any_of(arguments.begin(), arguments.end(), may_watch) ||
        is_true(call("_is_torch_function_mode_enabled", {})) ||
        is_true(call("_has_torch_function", {tuple_of(arguments)}))) {
      guard_ = call("DisableTorchFunction", {});
      call(attribute(guard_, "__enter__").get(), {});
    }
  }
  BeneathTorchFunction(const BeneathTorchFunction&) = delete;
  BeneathTorchFunction& operator=(const BeneathTorchFunction&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): this builtin fails only for want of memory.
  ~BeneathTorchFunction() {
    if (guard_.get() != nullptr) call(attribute(guard_, "__exit__").get(), {});
  }

 private:
  Object guard_;
};

/// Puts the arguments in the order of the parameters. False if they cannot be.
bool arrange(const Overload& overload, PyObject* const* given, std::size_t count,
             PyObject* keywords, std::vector<Object>& arranged) {
  if (count > overload.arity) return false;
  arranged.assign(overload.arity, {});
  for (std::size_t i = 0; i < count; ++i) arranged[i] = Object::borrow(given[i]);
  for (Py_ssize_t k = 0; keywords != nullptr && k < PyTuple_Size(keywords); ++k) {
    std::size_t i = count;
    while (i < overload.names.size() &&
           PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, k), overload.names[i]) != 0)
      ++i;
    if (i >= overload.names.size()) return false;
    arranged[i] = Object::borrow(given[count + static_cast<std::size_t>(k)]);
  }
  for (std::size_t i = count; i < overload.arity; ++i) {
    if (arranged[i].get() == nullptr && i < overload.defaults.size())
      arranged[i] = overload.defaults[i];
    if (arranged[i].get() == nullptr) return false;
  }
  return true;
}

[[noreturn]] void reject(const Function& function, PyObject* const* given, Py_ssize_t count,
                         PyObject* keywords) {
  std::string types;
  for (Py_ssize_t i = 0; i < count + (keywords == nullptr ? 0 : PyTuple_Size(keywords)); ++i) {
    if (i > 0) types += ", ";
    if (i >= count) types += to_text(Object::borrow(PyTuple_GetItem(keywords, i - count))) + '=';
    types += Py_TYPE(given[i])->tp_name;
  }
  std::string signatures;
  for (const Overload& overload : function.overloads) signatures += "\n    " + overload.signature();
  throw aten::Error("TypeError", function.name + "(): incompatible function arguments (" + types +
                                     "). It takes:" + signatures);
}

PyObject* dispatch(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  const auto& function = *static_cast<const Function*>(PyCapsule_GetPointer(self, nullptr));
  const auto turn = take_turn();
  ++epoch;
  bool has_torch_errors = false;
  try {
    std::vector<Object> arguments;
    for (const bool loose : {false, true}) {
      if (!loose && function.overloads.size() == 1) continue;
      for (const Overload& overload : function.overloads) {
        if (!arrange(overload, given, static_cast<std::size_t>(count), keywords, arguments))
          continue;
        has_torch_errors = overload.has_torch_errors;
        const BeneathTorchFunction beneath(arguments);
        Object result = overload.invoke(overload.function, arguments.data(), loose);
        if (result.get() != nullptr) return result.release();
      }
    }
    reject(function, given, count, keywords);
  } catch (...) {
    translate(has_torch_errors);
    return nullptr;
  }
}

}  // namespace

void Overload::describe(const char* text) { doc = text; }

void Overload::name_parameter(const char* name, const Object& default_value) {
  TORCH_CHECK(names.size() < arity, "py::arg names more parameters than the function has");
  names.push_back(name);
  defaults.push_back(default_value);
}

std::string Overload::signature() const {
  std::string text;
  for (std::size_t i = 0; i < arity; ++i) {
    text += (i > 0 ? ", " : "") + (i < names.size() ? names[i] : "arg" + std::to_string(i));
    text += std::string(": ") + types[i];
  }
  return '(' + text + ')';
}

}  // namespace fusejit::python

namespace fusejit::pybind {

using python::Object;

object object::attr(const char* name) const {
  TORCH_CHECK(held_.get() != nullptr, "the py::object is empty");
  PyObject* found = PyObject_GetAttrString(held_.get(), name);
  ++python::epoch;
  return object(Object::steal(found));
}

std::size_t tuple::size() const { return static_cast<std::size_t>(PyTuple_Size(held().get())); }

object tuple::operator[](std::size_t index) const {
  return object(Object::borrow(PyTuple_GetItem(held().get(), static_cast<Py_ssize_t>(index))));
}

void module_::set(const char* name, const Object& value) const {
  if (PyObject_SetAttrString(object_, name, value.get()) != 0) throw aten::Error();
}

void module_::add(const char* name, const python::Overload& overload) const {
  static auto& functions = *new std::map<std::string, python::Function>;
  python::Function& function = functions[name];
  function.name = name;
  function.overloads.push_back(overload);
  function.doc += name + overload.signature() + "\n\n" + overload.doc + '\n';
  function.definition = {
      function.name.c_str(),
      reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(python::dispatch)),
      METH_FASTCALL | METH_KEYWORDS, function.doc.c_str()};
  const Object self = Object::steal(PyCapsule_New(&function, nullptr, nullptr));
  const Object owner = python::attribute(Object::borrow(object_), "__name__");
  set(name, Object::steal(PyCFunction_NewEx(&function.definition, self.get(), owner.get())));
}

PyObject* describe_module(const char* name, void (*define)(module_&)) {
  static const auto definer = define;
  const auto fill = [](PyObject* module) {
    try {
      module_ wrapped(module);
      definer(wrapped);
      return 0;
    } catch (...) {
      python::translate(false);
      return -1;
    }
  };
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(+fill)}, {0, nullptr}};
  static PyModuleDef definition{
      PyModuleDef_HEAD_INIT, name, nullptr, 0, nullptr, slots, nullptr, nullptr, nullptr};
  return PyModuleDef_Init(&definition);
}

}  // namespace fusejit::pybind
