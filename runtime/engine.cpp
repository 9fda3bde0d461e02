#include "runtime/engine_state.hpp"
#include "runtime/settings.hpp"
#include "support/log.hpp"
#include "support/process.hpp"

namespace fusejit {

Engine::Engine() : Engine(Config::from_environment()) {}

Engine::Engine(const Config& config) : state_(std::make_shared<EngineState>(config)) {}

const Config& Engine::config() const { return state_->config; }

Counters Engine::counters() const { return state_->tally.read(); }

EngineState::EngineState(const Config& config)
    : config(settled(config)), fetcher(this->config, tally) {}

const Function& EngineState::fetch_and_load(const DeviceScope& scope, const Request& request,
                                            const Planner& plan) {
  const Entry entry = fetcher.resolve(request, plan, {scope.driver().version / 1000});
  const Stopwatch watch;
  const Function& function = Function::load(scope, entry);
  tally.load_nanoseconds += watch.elapsed().count();
  log::debug("loaded {} as {}", request.program.name, function.info().id);
  return function;
}

const Function& EngineState::load(const DeviceScope& scope, const Planner& plan) {
  const ForkBarrier barrier;
  const Request request(plan(scope.device().arch), scope.device().arch);
  if (!request.program.untracked.empty()) return fetch_and_load(scope, request, plan);

  std::promise<const Function*> promise;
  std::unique_lock lock(mutex_);
  const auto [slot, is_ours] = attempts_.try_emplace(request.key.id(), promise.get_future());
  const std::shared_future<const Function*> attempt = slot->second;
  lock.unlock();

  if (!is_ours) {
    const Function& function = *attempt.get();
    tally.memory_hits.increment();
    return function;
  }
  try {
    const Function& function = fetch_and_load(scope, request, plan);
    promise.set_value(&function);
    return function;
  } catch (...) {
    lock.lock();
    attempts_.erase(slot);  // So that a later call tries again.
    promise.set_exception(std::current_exception());
    throw;
  }
}

}  // namespace fusejit
