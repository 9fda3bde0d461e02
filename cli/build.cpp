#include "cli/build.hpp"

#include "cli/progress.hpp"
#include "cli/workers.hpp"
#include "deploy/model.hpp"
#include "support/error.hpp"
#include "support/parallel.hpp"
#include "support/value.hpp"

namespace fusejit::cli {

Inputs read_inputs(const BuildOptions& options) {
  if (options.files.empty() && options.ops.empty()) {
    reject(
        "name what to build: a manifest, a bundle, a model's config.json, or --op 'rms_norm "
        "hidden=4096 dtype=bf16'");
  }
  ModelOptions model{.tensor_parallel = options.tensor_parallel, .training = options.training};
  if (!options.dtype.empty())
    model.dtype = within("--dtype", [&] { return parse_dtype(options.dtype); });
  const auto is_model = [](const std::string& file) { return !model_config_at(file).empty(); };
  Inputs inputs;
  for (const std::string& file : options.files) {
    if (is_model(file)) {
      inputs.manifest.add(as_input([&] { return Manifest::from_model(file, model); }));
      continue;
    }
    const Manifest manifest = as_input([&] { return Manifest::from_file(file); });
    within(file, [&] { inputs.manifest.add(manifest); });
    if (!Bundle::is_bundle(file)) continue;
    inputs.bundles.emplace_back(file);
    for (const Arch arch : ManifestAccess::archs(manifest)) inputs.bundle_archs.push_back(arch);
  }
  if ((model.dtype || model.tensor_parallel != 1 || model.training) &&
      std::ranges::none_of(options.files, is_model)) {
    reject("--dtype, --tp and --training describe a model, but no file is a model's config");
  }
  for (const std::string& op : options.ops) {
    within(formatted("--op '{}'", op.substr(0, 200)), [&] { inputs.manifest.add_op(op); });
  }
  if (inputs.manifest.size() == 0) reject("the manifest names no op and no kernel");
  return inputs;
}

std::vector<Outcome> run_jobs(Fetcher& fetcher, const std::vector<Job>& jobs, unsigned workers,
                              Outcome (*work)(Fetcher&, const Job&)) {
  std::vector<Outcome> outcomes(jobs.size());
  Progress progress(jobs.size());
  const auto signal = run_in_workers(
      jobs.size(), worker_count(workers), [&](std::size_t i) { return work(fetcher, jobs[i]); },
      [&](std::size_t i, Outcome outcome) {
        progress.report(jobs[i], outcome);
        outcomes[i] = std::move(outcome);
      });
  const DiskCache* disk = fetcher.stores().disk();
  if (disk != nullptr) disk->sweep();  // After any worker that was killed.
  if (signal) throw Interrupted{*signal};
  return outcomes;
}

void print_failures(const WarmReport& report) {
  for (const auto& [what, message] : report.failures)
    print_note(formatted("FAILED {}: {}", what, message));
}

Json to_json(const WarmReport& report) {
  Json failures = Json::array();
  for (const auto& [kernel, message] : report.failures)
    failures.push_back({{"kernel", kernel}, {"message", message}});
  return {{"compiled", report.compiled},      {"cached", report.cached},
          {"failed", report.failures.size()}, {"failures", failures},
          {"published", report.published},    {"unpublished", report.unpublished}};
}

std::string to_text(const WarmReport& report) {
  std::string text = formatted("{} compiled, {} already cached, {} failed", report.compiled,
                               report.cached, report.failures.size());
  if (report.published > 0) text += formatted("; {} published", report.published);
  if (report.unpublished > 0) text += formatted("; {} could not be published", report.unpublished);
  return text;
}

}  // namespace fusejit::cli
