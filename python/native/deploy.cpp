#include "fusejit/deploy.hpp"

#include "deploy/model.hpp"
#include "deploy/pack.hpp"
#include "native/array.hpp"
#include "native/kernel.hpp"
#include "runtime/settings.hpp"
#include "support/value.hpp"

namespace fusejit::python {
namespace {

/// Runs `build(engine)` without the GIL, on copies that other threads cannot change.
nb::tuple report_of(auto build) {
  const WarmReport report = without_gil([&, &engine = current_engine()] { return build(engine); });
  nb::list failures;
  for (const auto& [kernel, message] : report.failures)
    failures.append(nb::make_tuple(kernel, decoded(message)));
  return nb::make_tuple(report.compiled, report.cached, report.published, report.unpublished,
                        failures);
}

}  // namespace

void bind_deploy(nb::module_& module) {
  nb::class_<Manifest>(module, "Manifest")
      .def(nb::init<>())
      .def_static("from_file",
                  [](const fs::path& path) { return Manifest::from_file(with_home(path)); })
      .def_static("from_model",
                  [](const fs::path& path, std::string_view dtype, int ranks, bool training) {
                    ModelOptions options{.tensor_parallel = ranks, .training = training};
                    if (!dtype.empty()) options.dtype = parse_dtype(dtype);
                    try {
                      return nb::cast(Manifest::from_model(with_home(path), options));
                    } catch (const UnlistedModel& error) {
                      return nb::object(decoded(error.what()));
                    }
                  })
      .def_static("from_json", &Manifest::from_json)
      .def("to_json", &Manifest::to_json)
      .def("size", &Manifest::size)
      .def("add", [](Manifest& self, const Manifest& other) { self.add(other); })
      .def("add_op", [](Manifest& self, std::string_view text) { self.add_op(text); })
      .def("add_graph", [](Manifest& self, std::string_view text) { self.add_graph(text); })
      .def("add_arch", [](Manifest& self, std::string_view arch) { self.add_arch(arch); })
      .def("add_kernel", [](Manifest& self, const BoundKernel& kernel) {
        ManifestAccess::add(self, kernel.program());
      });

  module.def("is_model",
             [](const fs::path& path) { return !model_config_at(with_home(path)).empty(); });
  module.def("lists_only_text",
             [](const fs::path& path) { return lists_only_text(with_home(path)); });
  module.def("model_dtypes", [](const fs::path& path, std::string_view dtype) {
    nb::list names;
    for (const DType each : model_dtypes(
             with_home(path), dtype.empty() ? std::nullopt : std::optional(parse_dtype(dtype))))
      names.append(Torch::get()->dtype(each));
    return names;
  });

  module.def("warm", [](const Manifest& manifest, std::vector<std::string> archs, unsigned jobs) {
    return report_of([manifest, options = WarmOptions{std::move(archs), jobs}](
                         const Engine& engine) { return warm(engine, manifest, options); });
  });
  module.def("pack", [](const Manifest& manifest, const fs::path& path,
                        std::vector<std::string> archs, unsigned jobs, bool extends) {
    return report_of([manifest, path, extends,
                      options = WarmOptions{std::move(archs), jobs}](const Engine& engine) {
      return pack(engine.config(), manifest, with_home(path), options,
                  extends ? Existing::extended : Existing::replaced);
    });
  });
  module.def("preload", [](const Manifest& manifest, int device) {
    without_gil(
        [manifest, device, &engine = current_engine()] { preload(engine, manifest, device); });
  });
}

}  // namespace fusejit::python
