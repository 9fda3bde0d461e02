#include <future>

#include "deploy/extensions.hpp"
#include "deploy/job.hpp"
#include "runtime/engine_state.hpp"
#include "support/parallel.hpp"

namespace fusejit {

WarmReport warm(const Engine& engine, const Manifest& manifest, const WarmOptions& options) {
  Fetcher& fetcher = state_of(engine).fetcher;
  const std::vector<Job> jobs = jobs_for(manifest, choose_archs(options.archs, manifest));
  std::vector<Outcome> outcomes(jobs.size());
  in_parallel(jobs.size(), worker_count(options.jobs),
              [&](std::size_t i) { outcomes[i] = warm_one(fetcher, jobs[i]); });
  mark_evicted(fetcher, jobs, outcomes);
  WarmReport report;
  summarise(jobs, outcomes, report);
  warm_extensions(fetcher.stores(), manifest, report);
  return report;
}

void preload(const Engine& engine, const Manifest& manifest, int device) {
  EngineState& state = state_of(engine);
  const DeviceScope scope(nullptr, device);
  const std::vector<Job> jobs = jobs_for(manifest, {scope.device().arch});
  // Compiles may run side by side; the code then goes into the caller's context.
  std::vector<const Function*> functions(jobs.size());
  in_parallel(jobs.size(), worker_count(0), [&](std::size_t i) {
    const DeviceScope own(nullptr, scope.device().ordinal);
    functions[i] = &state.load(own, jobs[i].planner());
  });
  for (const Function* function : functions) function->preload(scope);
  for (const auto& [identity, item] : ManifestAccess::items(manifest)) {
    if (item->op != nullptr && item->op->prepare) item->op->prepare(scope, state.config);
  }
}

std::future<WarmReport> warm_async(const Engine& engine, const Manifest& manifest,
                                   const WarmOptions& options) {
  return std::async(std::launch::async, warm, engine, manifest, options);
}

std::future<void> preload_async(const Engine& engine, const Manifest& manifest, int device) {
  // The current device is this thread's, not the new one's.
  return std::async(std::launch::async, preload, engine, manifest,
                    DeviceScope(nullptr, device).device().ordinal);
}

}  // namespace fusejit
