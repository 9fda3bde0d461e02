#include "runtime/engine_state.hpp"
#include "support/log.hpp"
#include "support/process.hpp"

namespace fusejit {

void Engine::add_bundle(std::span<const std::byte> bytes) {
  state_->fetcher.stores().bundles().add(
      Bundle({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, "the bundle in memory"));
}

const Config& Engine::config() const { return state_->config; }

Counters Engine::counters() const { return state_->tally.read(); }

EngineState::EngineState(Config settled, Fetcher::Observer observer)
    : config(std::move(settled)), fetcher(config, tally, std::move(observer)) {}

EngineState::Loaded EngineState::fetch_and_load(const DeviceScope& scope, const Request& request,
                                                const Planner& plan) {
  const Entry entry = fetcher.resolve(request, plan, {scope.driver().version / 1000});
  const Stopwatch watch;
  const Function& function = Function::load(scope, entry);
  tally.load_nanoseconds += watch.elapsed().count();
  log::debug("loaded {} as {}", request.program.name, function.info().id);
  return {function, entry.binary.toolkit_headers.value_or(std::vector<ToolkitHeader>())};
}

const Function& EngineState::load(const DeviceScope& scope, const Planner& plan) {
  const ForkBarrier barrier;
  const Request request(plan(scope.device().arch), scope.device().arch);
  if (!request.program.untracked.empty()) return fetch_and_load(scope, request, plan).function;

  std::promise<Loaded> promise;
  std::unique_lock lock(mutex_);
  const auto [slot, is_ours] = attempts_.try_emplace(request.key.id(), promise.get_future());
  const std::shared_future<Loaded> attempt = slot->second;
  lock.unlock();

  if (!is_ours) {
    const Loaded& loaded = attempt.get();
    if (fetcher.chooser().have_changed(loaded.toolkit_headers))
      return fetch_and_load(scope, request, plan).function;
    tally.memory_hits.increment();
    return loaded.function;
  }
  try {
    promise.set_value(fetch_and_load(scope, request, plan));
    return attempt.get().function;
  } catch (...) {
    lock.lock();
    attempts_.erase(slot);  // So that a later call tries again.
    promise.set_exception(std::current_exception());
    throw;
  }
}

}  // namespace fusejit
