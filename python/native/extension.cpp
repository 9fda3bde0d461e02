// What fusejit.cpp_extension needs of the core: its stores, NVRTC and the driver.
#include <algorithm>

#include <fcntl.h>
#include <sys/mman.h>

#include "jit/compiler.hpp"
#include "jit/directives.hpp"
#include "jit/reflection.hpp"
#include "native/module.hpp"
#include "runtime/artifact.hpp"
#include "runtime/bundled_extensions.hpp"
#include "runtime/extension_miss.hpp"
#include "support/error.hpp"

namespace fusejit::python {
namespace {

using Pairs = std::vector<std::pair<std::string, nb::bytes>>;

std::vector<Field> to_fields(const Pairs& pairs) {
  std::vector<Field> fields;
  for (const auto& [label, value] : pairs) fields.push_back({label, to_string(value)});
  return fields;
}

std::vector<Pairs> find_bundled_keys(const Pairs& fields) {
  const std::vector<Key> keys =
      without_gil([key = Key(to_fields(fields)), &engine = current_engine()] {
        return bundled_keys(state_of(engine).fetcher.stores(), key);
      });
  std::vector<Pairs> all;
  for (const Key& key : keys) {
    Pairs& pairs = all.emplace_back();
    for (const auto& [label, value] : key.fields()) pairs.emplace_back(label, to_bytes(value));
  }
  return all;
}

nb::list find_bundled_builds(const Pairs& fields, const std::string& build) {
  const std::vector<std::string> codes =
      without_gil([&, key = Key(to_fields(fields)), &engine = current_engine()] {
        return bundled_builds(state_of(engine), key, build);
      });
  nb::list all;
  for (const std::string& code : codes) all.append(to_bytes(code));
  return all;
}

nb::object explain_bundles_miss(const Pairs& fields, const std::string& build) {
  return decoded(without_gil([&, key = Key(to_fields(fields)), &engine = current_engine()] {
    return describe_bundles_miss(state_of(engine), key, build);
  }));
}

void tell_recorder(const Key& key, const std::string& problem) {
  const auto& record = state_of(current_engine()).fetcher.observer().extension;
  if (record) without_gil([&] { record(key, problem); });
}

nb::tuple scan(const nb::bytes& text) {
  const Directives found = scan_directives({text.c_str(), text.size()});
  nb::list includes, macros, conditions;
  for (const auto& [name, angled, begin, end, is_probe] : found.includes)
    includes.append(nb::make_tuple(to_bytes(name), angled, begin, end));
  for (const auto& macro : found.macros) macros.append(decoded(macro.name.text));
  for (const auto& name : found.conditions) conditions.append(decoded(name.text));
  return nb::make_tuple(includes, macros, conditions, !found.opaque.empty());
}

nb::tuple describe_nvrtc() {
  const Toolchain& found =
      *without_gil([&engine = current_engine()] { return &state_of(engine).fetcher.toolchain(); });
  if (!found.has_all_headers) {
    fail(ErrorKind::no_compiler, "the CUDA headers are not all there; {}",
         found.how_to_get_headers());
  }
  return nb::make_tuple(found.library, found.id.major, found.id.minor, found.id.build,
                        found.id.headers, found.include_dirs);
}

nb::tuple compile_kernels(const Pairs& files, const std::vector<std::string>& flags,
                          std::string_view arch_name, const std::vector<std::string>& kernels) {
  const bool specific = arch_name.ends_with('a');
  const Arch arch{Arch::parse(arch_name.substr(0, arch_name.size() - specific)).number, specific};
  KernelOptions options{.flags = flags, .arch_specific = arch.specific};
  for (const auto& [name, text] : std::span(files).subspan(1))
    options.headers[name] = to_string(text);
  const Source source(to_string(files.at(0).second), files[0].first);
  const Module module = without_gil([&, &engine = current_engine()] {
    Program program = user_program(source, "extension", {}, options);
    program.name = source.name();
    const Toolchain& toolchain = state_of(engine).fetcher.toolchain();
    return compile_module(toolchain, program, nearest_supported(toolchain, arch), kernels);
  });
  nb::list symbols;
  for (const auto& [symbol, sizes] : module.kernels) symbols.append(nb::make_tuple(symbol, sizes));
  return nb::make_tuple(to_bytes(module.cubin), to_bytes(module.ptx), symbols);
}

std::vector<std::string> device_archs() {
  std::vector<std::string> names;
  for (const Device& device : Driver::get().devices) names.push_back(device.arch.name());
  return names;
}

bool cubin_runs_on(int built_for, int device) {
  return std::ranges::count(Arch{device}.runnable(), Arch{built_for}) > 0;
}

/// A descriptor. Conda's Python has no os.memfd_create.
int memory_file(const std::string& name) {
  const int descriptor = ::memfd_create(name.c_str(), MFD_CLOEXEC);
  if (descriptor >= 0) return descriptor;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

}  // namespace

void bind_extensions(nb::module_& module) {
  module.def("scan_directives", scan);
  module.def("describe_nvrtc", describe_nvrtc);
  module.def("compile_kernels", compile_kernels);
  module.def("demangle", demangle);
  module.def("device_archs", device_archs);
  module.def("cubin_runs_on", cubin_runs_on);
  module.def("memory_file", memory_file);
  module.def("bundled_keys", find_bundled_keys);
  module.def("bundled_builds", find_bundled_builds);
  module.def("describe_bundles_miss", explain_bundles_miss);
  module.def("record_extension",
             [](const Pairs& fields) { tell_recorder(Key(to_fields(fields)), ""); });
  module.def("record_unpackable", [](const std::string& name, const std::string& problem) {
    tell_recorder(Key({{"name", name}}), problem);
  });

  nb::class_<Artifact>(module, "Artifact")
      .def("__init__",
           [](Artifact* self, const Pairs& fields, const std::string& build, bool for_fleet) {
             without_gil([&, key = Key(to_fields(fields)), &engine = current_engine()] {
               new (self)
                   Artifact(state_of(engine), key, build, for_fleet ? Tier::remote : Tier::disk);
             });
           })
      .def("found",
           [](const Artifact& self) -> std::optional<nb::bytes> {
             if (self.bytes() == nullptr) return std::nullopt;
             return to_bytes(*self.bytes());
           })
      .def("log", [](const Artifact& self) { return to_bytes(self.log()); })
      .def("copy_to",
           [](const Artifact& self, const fs::path& path) {
             if (self.bytes() == nullptr) return false;
             without_gil([&] {
               File file(path, O_WRONLY | O_CREAT | O_EXCL);
               file.write(*self.bytes());
               file.close();
             });
             return true;
           })
      .def(
          "store",
          [](Artifact& self, const nb::bytes& bytes, const std::string& tool, int major, int minor,
             const Pairs& sources, const nb::bytes& log, bool is_refusal) {
            without_gil([&, text = to_string(bytes), fields = to_fields(sources),
                         note = to_string(log)]() mutable {
              self.store(std::move(text), tool, major, minor, std::move(fields), std::move(note),
                         is_refusal);
            });
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("log") = nb::bytes(""),
          nb::arg("is_refusal") = false)
      .def("end_turn", [](Artifact& self) { without_gil([&] { self.end_turn(); }); });
}

}  // namespace fusejit::python
