#include "cli/build.hpp"
#include "deploy/extensions.hpp"
#include "runtime/engine_state.hpp"

namespace fusejit::cli {
namespace {

DriverLimit limit_of_this_machine() {
  try {
    return {Driver::get().version / 1000};
  } catch (const Error&) {
    return {};
  }
}

/// Looks each kernel up just as a process here would with compiling off.
int check(Fetcher& fetcher, const Manifest& manifest, const std::vector<Job>& jobs, bool json) {
  Stores& stores = fetcher.stores();
  const DriverLimit limit = limit_of_this_machine();
  WarmReport report;
  std::string refusal;
  for (const Job& job : jobs) {
    if (fetcher.find_runnable(job.request(), job.planner(), limit)) {
      ++report.cached;
    } else {
      report.failures.push_back({job.describe(), stores.holds(job.request().key)
                                                     ? "stored, but unusable here"
                                                     : "missing"});
      if (refusal.empty()) refusal = stores.why_not_loaded(job.request().key);
    }
  }
  if (!refusal.empty()) print_note(refusal);
  if (!report.failures.empty()) stores.bundles().warn_if_stale(this_writer());
  const std::size_t missing_kernels = report.failures.size();
  check_extensions(stores, manifest, report);
  if (json) {
    print_json(to_json(report));
  } else {
    for (const auto& [kernel, problem] : std::span(report.failures).first(missing_kernels))
      print_line(formatted("{}: {}", problem, kernel));
    for (const auto& [extension, why] : std::span(report.failures).subspan(missing_kernels))
      print_line(formatted("missing: {}: {}", extension, why));
    print_line(formatted("{} cached, {} missing", report.cached, report.failures.size()));
  }
  return report.failures.empty() ? exit_success : exit_failure;
}

}  // namespace

int warm(const BuildOptions& options) {
  const Inputs inputs = read_inputs(options);
  const std::vector<Job> jobs =
      jobs_for(inputs.manifest, choose_archs(options.archs, inputs.manifest));
  Config config = Config::from_environment();
  if (options.check)
    config.bundles.insert(config.bundles.end(), inputs.bundles.begin(), inputs.bundles.end());
  const Engine engine(config);
  Fetcher& fetcher = state_of(engine).fetcher;
  if (options.check) return check(fetcher, inputs.manifest, jobs, options.json);

  std::vector<Outcome> outcomes = run_jobs(fetcher, jobs, options.jobs, warm_one);
  if (const std::size_t evicted = mark_evicted(fetcher, jobs, outcomes); evicted > 0) {
    print_note(formatted("FAILED: {} did not fit in the cache; raise FUSEJIT_CACHE_SIZE",
                         counted(evicted, "kernel")));
  }
  WarmReport report;
  warm_extensions(fetcher.stores(), inputs.manifest, report);
  print_failures(report);
  summarise(jobs, outcomes, report);
  options.json ? print_json(to_json(report)) : print_line(to_text(report));
  return report.failures.empty() ? exit_success : exit_failure;
}

}  // namespace fusejit::cli
