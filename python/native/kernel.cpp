#include "native/kernel.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "native/arguments.hpp"
#include "support/value.hpp"

namespace fusejit::python {
namespace {

/// Reads the (name, type, value) triples that _runtime/kernel.py makes.
Params to_params(const nb::tuple& triples) {
  Params params;
  for (const nb::handle triple : triples) {
    const auto name = nb::cast<std::string>(triple[0]);
    const auto type = nb::cast<std::string>(triple[1]);
    const nb::object value = triple[2];
    params.push_back({name, within(name, [&]() -> Value {
                        if (type == "bool") return nb::cast<bool>(value);
                        if (type == "dtype") return parse_dtype(nb::cast<std::string>(value));
                        if (type == "string") return nb::cast<std::string>(value);
                        if (type == "fp32") return static_cast<float>(double{nb::float_(value)});
                        if (type == "fp64") return double{nb::float_(value)};
                        if (std::int64_t number = 0; nb::try_cast(value, number)) return number;
                        reject("{} does not fit in 64 bits", nb::str(value).c_str());
                      })});
  }
  return params;
}

Dim3 to_extent(const char* name, nb::handle object) {
  std::array<std::int64_t, 3> sizes{1, 1, 1};
  if (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr())) {
    const std::size_t count = nb::len(object);
    bool valid = count >= 1 && count <= sizes.size();
    for (std::size_t i = 0; valid && i < count; ++i) valid = nb::try_cast(object[i], sizes[i]);
    if (valid) return {sizes[0], sizes[1], sizes[2]};
  } else if (nb::try_cast(object, sizes[0])) {
    return {sizes[0]};
  }
  reject("{} is {}; it must be an integer, or a tuple of one to three", name,
         nb::repr(object).c_str());
}

/// A negative `stream` stands for the arrays' current one, and `cooperative` for the default.
void launch(BoundKernel& kernel, const nb::tuple& given, const nb::tuple& extents,
            std::int64_t shared_bytes, std::int64_t stream, int device, bool dependent_launch,
            int cooperative, bool strided) {
  if (shared_bytes < 0) reject("shared_bytes is {}; it must not be negative", shared_bytes);
  LaunchConfig config{.grid = to_extent("grid", extents[0]),
                      .block = to_extent("block", extents[1]),
                      .stream = reinterpret_cast<Stream>(stream),
                      .shared_bytes = static_cast<std::size_t>(shared_bytes),
                      .cluster = to_extent("cluster", extents[2]),
                      .dependent_launch = dependent_launch,
                      .device = device,
                      .cooperative = cooperative < 0 ? std::optional<bool>() : cooperative != 0};
  Arguments arguments(kernel.program().name, given, config, stream >= 0);

  const std::shared_ptr<Specialization> current = kernel.current();
  const DeviceScope scope(config.stream, config.device);
  const Function* function = current->find(scope);
  if (function == nullptr) function = without_gil([&] { return &current->load(scope); });
  const std::span<const Argument> converted = arguments.convert(*function, strided);
  without_gil([&] {
    current->launch(scope, *function, config, converted);
    arguments.order_after(scope, config.stream);
  });
  arguments.mark_written(*function);
}

}  // namespace

nb::dict to_python(const KernelInfo& info) {
  nb::dict fields;
  fields["id"] = info.id;
  fields["symbol"] = info.symbol;
  fields["registers"] = info.resources.registers;
  fields["shared_bytes"] = info.resources.shared_bytes;
  fields["local_bytes"] = info.resources.local_bytes;
  fields["spill_bytes"] = info.resources.spill_bytes;
  fields["log"] = decoded(info.log);
  return fields;
}

void bind_kernels(nb::module_& module) {
  nb::class_<Source>(module, "Source")
      .def(nb::init<std::string>())
      .def_static("from_file", &Source::from_file);

  nb::class_<UserKernel>(module, "Template")
      .def("__init__",
           [](UserKernel* self, const Source& source, std::string_view entry,
              std::vector<fs::path> include_dirs, std::map<std::string, std::string> headers,
              std::vector<std::string> flags, bool arch_specific) {
             new (self) UserKernel(
                 source, entry,
                 {std::move(include_dirs), std::move(headers), std::move(flags), arch_specific});
           })
      .def("specialize", [](const UserKernel& self, const nb::tuple& params) {
        return BoundKernel(self.specialize(to_params(params)));
      });

  nb::class_<BoundKernel>(module, "Kernel")
      .def("describe", [](const BoundKernel& self) { return self.program().describe(); })
      .def("launch", launch)
      .def("preload",
           [](BoundKernel& self, int device) {
             return to_python(without_gil(
                 [device, kernel = self.current()] { return kernel->preload(device); }));
           })
      .def("compile", [](BoundKernel& self, std::string_view arch) {
        return to_python(
            without_gil([arch, kernel = self.current()] { return kernel->compile(arch); }));
      });
}

}  // namespace fusejit::python
