#include <atomic>
#include <future>

#include "deploy/job.hpp"
#include "runtime/engine_state.hpp"

namespace fusejit {
namespace {

/// Calls work(0) ... work(count - 1) from several threads, and rethrows a failure.
void in_parallel(std::size_t count, unsigned threads,
                 const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  const auto drain = [&] {
    for (std::size_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<std::size_t>(threads, count)) {
    helpers.push_back(std::async(std::launch::async, drain));
  }
  drain();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace

WarmReport warm(const Engine& engine, const Manifest& manifest, const WarmOptions& options) {
  Fetcher& fetcher = state_of(engine).fetcher;
  const std::vector<Job> jobs = jobs_for(manifest, choose_archs(options.archs, manifest));
  std::vector<Outcome> outcomes(jobs.size());
  in_parallel(jobs.size(), worker_count(options.jobs),
              [&](std::size_t i) { outcomes[i] = warm_one(fetcher, jobs[i]); });
  mark_evicted(fetcher, jobs, outcomes);
  return summarise(jobs, outcomes);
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
