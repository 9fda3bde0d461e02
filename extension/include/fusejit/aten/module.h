/// PYBIND11_MODULE, with m.def, m.doc, m.attr and py::arg.
#ifndef FUSEJIT_ATEN_MODULE_H
#define FUSEJIT_ATEN_MODULE_H

#include <fusejit/aten/handles.h>

namespace fusejit::python {

/// A C++ function as Python calls it.
struct Overload {
  void describe(const char* text);
  void name_parameter(const char* name, const Object& default_value);
  std::string signature() const;

  /// Gives no object if the arguments do not fit.
  Object (*invoke)(void* function, const Object* arguments, bool loose);
  void* function;  ///< Kept for ever, as the module is.
  std::size_t arity;
  const char* const* types;
  bool has_torch_errors = false;  ///< Whether every C++ exception becomes a RuntimeError.
  const char* doc = "";
  std::vector<const char*> names = {};
  std::vector<Object> defaults = {};
};

template <class... T>
inline constexpr const char* type_names[] = {Convert<std::decay_t<T>>::name..., nullptr};

template <class Function, class Result, class... Parameters>
Object invoke(void* function, const Object* arguments, bool loose) {
  Slots<std::index_sequence_for<Parameters...>, Parameters...> slots;
  if (!slots.load(arguments, loose)) return {};
  if constexpr (std::is_void_v<Result>) {
    slots.pass_to(*static_cast<Function*>(function));
    return Argument(std::nullopt).object;
  } else {
    return Convert<std::decay_t<Result>>::cast(slots.pass_to(*static_cast<Function*>(function)));
  }
}

template <class Result, class... Parameters>
Overload overload_of(Result (*function)(Parameters...)) {
  using Function = decltype(function);
  return {invoke<Function, Result, Parameters...>, new Function(function), sizeof...(Parameters),
          type_names<Parameters...>};
}

template <class Function, class Result, class... Parameters>
Overload overload_of(const Function& lambda, Result (Function::*)(Parameters...) const) {
  return {invoke<Function, Result, Parameters...>, new Function(lambda), sizeof...(Parameters),
          type_names<Parameters...>};
}

template <class Function, class = decltype(&Function::operator())>
Overload overload_of(const Function& lambda) {
  return overload_of(lambda, &Function::operator());
}

inline Overload overload_of(const Overload& wrapped) { return wrapped; }

}  // namespace fusejit::python

namespace fusejit::aten {

template <class Function>
python::Overload wrap_pybind_function(Function function) {
  python::Overload overload = python::overload_of(function);
  overload.has_torch_errors = true;
  return overload;
}

}  // namespace fusejit::aten

namespace fusejit::pybind {

struct arg {
  explicit arg(const char* name) : name(name) {}
  template <class T>
  arg& operator=(const T& value) {
    using Plain = std::conditional_t<std::is_array_v<T>, const char*, T>;
    default_value = python::Convert<Plain>::cast(value);
    return *this;
  }
  arg& none(bool is_allowed = true) {
    TORCH_CHECK(is_allowed, "py::arg::none(false) is not supported");
    return *this;
  }

  const char* name;
  python::Object default_value;
};

namespace literals {
inline arg operator""_a(const char* name, std::size_t) { return arg(name); }
}  // namespace literals

class module_ {
 public:
  struct Attribute {
    template <class T>
    void operator=(const T& value) const {
      owner->set(name, (arg(name) = value).default_value);
    }
    const module_* owner;
    const char* name;
  };

  explicit module_(_object* module) : object_(module) {}

  template <class Function, class... Extra>
  module_& def(const char* name, Function function, const Extra&... extra) {
    python::Overload overload = python::overload_of(function);
    (note(overload, extra), ...);
    add(name, overload);
    return *this;
  }

  Attribute attr(const char* name) const { return {this, name}; }
  Attribute doc() const { return attr("__doc__"); }

 private:
  static void note(python::Overload& overload, const char* doc) { overload.describe(doc); }
  static void note(python::Overload& overload, const arg& parameter) {
    overload.name_parameter(parameter.name, parameter.default_value);
  }
  void add(const char* name, const python::Overload& overload) const;
  void set(const char* name, const python::Object& value) const;

  _object* object_;
};

using module = module_;

/// What the library's only export gives Python.
_object* describe_module(const char* name, void (*define)(module_&));

}  // namespace fusejit::pybind

namespace pybind11 {
using namespace fusejit::pybind;
}
namespace py = pybind11;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define PYBIND11_MODULE(name, variable)                                              \
  static void fusejit_define(::fusejit::pybind::module_&);                           \
  extern "C" [[gnu::visibility("default")]] _object* FUSEJIT_JOIN(PyInit_, name)() { \
    return ::fusejit::pybind::describe_module(#name, fusejit_define);                \
  }                                                                                  \
  void fusejit_define(::fusejit::pybind::module_& variable)
// NOLINTEND(bugprone-macro-parentheses)

#endif
