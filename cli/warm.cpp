#include "cli/build.hpp"
#include "runtime/engine_state.hpp"

namespace fusejit::cli {
namespace {

/// Looks each kernel up just as a process with compiling off would.
int check(Fetcher& fetcher, const std::vector<Job>& jobs, bool json) {
  std::vector<std::string> missing;
  for (const Job& job : jobs) {
    if (!fetcher.find_runnable(job.request(), job.planner())) missing.push_back(job.describe());
  }
  if (!missing.empty()) fetcher.bundles().warn_if_stale();
  const std::size_t cached = jobs.size() - missing.size();
  if (json) {
    Json report = to_json({.cached = cached, .failures = {}});
    report["missing"] = missing;
    print_json(report);
  } else {
    for (const std::string& kernel : missing) print_line("missing: " + kernel);
    print_line(formatted("{} cached, {} missing", cached, missing.size()));
  }
  return missing.empty() ? exit_success : exit_failure;
}

}  // namespace

int warm(const BuildOptions& options) {
  const Manifest manifest = read_inputs(options).manifest;
  const std::vector<Job> jobs = jobs_for(manifest, choose_archs(options.archs, manifest));
  const Engine engine;
  Fetcher& fetcher = state_of(engine).fetcher;
  if (options.check) return check(fetcher, jobs, options.json);

  std::vector<Outcome> outcomes = run_jobs(fetcher, jobs, options.jobs, warm_one);
  if (const std::size_t evicted = mark_evicted(fetcher, jobs, outcomes); evicted > 0) {
    print_note(formatted("FAILED: {} did not fit in the cache; raise FUSEJIT_CACHE_SIZE",
                         counted(evicted, "kernel")));
  }
  const WarmReport report = summarise(jobs, outcomes);
  options.json ? print_json(to_json(report)) : print_line(to_text(report));
  return report.failures.empty() ? exit_success : exit_failure;
}

}  // namespace fusejit::cli
