#include "native/kernel.hpp"

#include "support/error.hpp"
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

std::vector<std::string> parameter_types(BoundKernel& self, int device) {
  return without_gil([device, kernel = self.current()] {
    std::vector<std::string> types;
    for (const auto& parameter : kernel->function(DeviceScope(nullptr, device)).parameters())
      types.push_back(parameter.type);
    return types;
  });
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
      .def("parameters", parameter_types)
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
