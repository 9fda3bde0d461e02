/// What the parts of the `fusejit._native` module share.
#pragma once

#include <string_view>
#include <utility>

// Every file must see the same casters, or a type would be converted in two ways.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "fusejit/communicator.hpp"
#include "fusejit/engine.hpp"

namespace fusejit::python {

namespace nb = nanobind;

/// The Engine of the settings in force. Engines are never destroyed, so the reference stays good
/// while another thread changes the settings.
const Engine& current_engine();

/// An operator can take only a number for one. Throws if it has been closed.
Communicator communicator_of(std::int64_t number);

inline std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes to_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

/// A str of text that need not be UTF-8, as a log that quotes the source need not.
nb::object decoded(std::string_view text);

/// Takes the GIL back. If the interpreter is shutting down, the thread sleeps until the end.
void reacquire_gil(PyThreadState* thread) noexcept;

/// Runs `work`, which must not touch Python, while other Python threads run.
template <class Work>
decltype(auto) without_gil(Work&& work) {
  struct Released {
    PyThreadState* thread = PyEval_SaveThread();
    ~Released() { reacquire_gil(thread); }
  };
  const Released released;
  return std::forward<Work>(work)();
}

void bind_settings(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_graphs(nb::module_& module);
void bind_traces(nb::module_& module);
void bind_communicators(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_deploy(nb::module_& module);
void bind_extensions(nb::module_& module);

}  // namespace fusejit::python
