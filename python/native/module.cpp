#include "native/module.hpp"

#include <array>

#include <unistd.h>

#include "fusejit/error.hpp"
#include "fusejit/version.hpp"
#include "support/format.hpp"
#include "support/value.hpp"

namespace fusejit::python {
namespace {

void translate(const std::exception_ptr& thrown, void* errors) {
  static constexpr std::array by_kind{
      "InvalidArgumentError", "CompileError", "NoCompilerError", "NotCachedError",
      "DriverError",          "FileError",    "FormatError",     "CommunicationError"};
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = nb::handle(static_cast<PyObject*>(errors))
                                .attr(by_kind.at(static_cast<std::size_t>(error.kind())));
    PyErr_SetObject(type.ptr(), decoded(error.what()).ptr());
  }
}

}  // namespace

nb::object decoded(std::string_view text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

void reacquire_gil(PyThreadState* thread) noexcept {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    // Before 3.14, Python ends a late daemon thread by unwinding it, which would abort here.
    while (true) pause();
  }
}

}  // namespace fusejit::python

NB_MODULE(_native, module) {
  using namespace fusejit::python;
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate,
                                    nb::module_::import_("fusejit._errors").release().ptr());
  module.attr("version") = fusejit::formatted("{}.{}.{}", FUSEJIT_VERSION_MAJOR,
                                              FUSEJIT_VERSION_MINOR, FUSEJIT_VERSION_PATCH)
                               .c_str();
  module.def("dtype_name",
             [](std::string_view text) { return fusejit::name_of(fusejit::parse_dtype(text)); });
  bind_settings(module);
  bind_ops(module);
  bind_graphs(module);
  bind_traces(module);
  bind_communicators(module);
  bind_kernels(module);
  bind_deploy(module);
  bind_extensions(module);
}
