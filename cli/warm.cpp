#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/progress.hpp"
#include "cli/workers.hpp"
#include "runtime/engine_state.hpp"
#include "support/process.hpp"

namespace fusejit::cli {

int warm(const BuildOptions& options) {
  Manifest manifest;
  for (const std::string& op : options.ops) {
    within(formatted("--op '{}'", op), [&] { manifest.add_op(op); });
  }
  if (options.ops.empty()) reject("name what to build, with --op");
  const std::vector<Job> jobs = jobs_for(manifest, choose_archs(options.archs, manifest));

  const Engine engine;
  Fetcher& fetcher = state_of(engine).fetcher;
  std::vector<Outcome> outcomes(jobs.size());
  {
    Progress progress(jobs.size());
    const auto signal = run_in_workers(
        jobs.size(), worker_count(options.jobs),
        [&](std::size_t i) { return warm_one(fetcher, jobs[i]); },
        [&](std::size_t i, Outcome outcome) {
          progress.report(jobs[i], outcome);
          outcomes[i] = std::move(outcome);
        });
    if (signal) return 128 + *signal;
  }
  const WarmReport report = summarise(fetcher, jobs, outcomes);
  for (const auto& [kernel, message] : report.failures) {
    if (message.starts_with("it was evicted"))
      print_note(formatted("FAILED {}: {}", kernel, message));
  }
  if (options.json) {
    print_json({{"compiled", report.compiled},
                {"cached", report.cached},
                {"failed", report.failures.size()}});
  } else {
    print_line(formatted("{} compiled, {} already cached, {} failed", report.compiled,
                         report.cached, report.failures.size()));
  }
  return report.failures.empty() ? exit_success : exit_failure;
}

}  // namespace fusejit::cli
