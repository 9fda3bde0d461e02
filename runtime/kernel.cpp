#include "fusejit/kernel.hpp"

#include <algorithm>

#include "runtime/engine_state.hpp"

namespace fusejit {

struct Kernel::State {
  State(std::shared_ptr<EngineState> engine, Program program)
      : engine(std::move(engine)), program(std::move(program)) {}

  Planner planner() const {
    return [this](Arch) { return program; };
  }

  const Function& function(const DeviceScope& scope) {
    auto& slot = by_device[static_cast<std::size_t>(scope.device().ordinal)];
    if (const Function* found = slot.load(std::memory_order_acquire)) [[likely]] {
      engine->tally.memory_hits.increment();
      return *found;
    }
    const Function& loaded = engine->load(scope, planner());
    slot = &loaded;
    return loaded;
  }

  const std::shared_ptr<EngineState> engine;
  const Program program;
  std::array<std::atomic<const Function*>, Device::max_count> by_device{};
};

Kernel Engine::kernel(const Source& source, std::string_view entry, const Params& params,
                      const KernelOptions& options) const {
  return Kernel(
      std::make_shared<Kernel::State>(state_, user_program(source, entry, params, options)));
}

void Kernel::launch_with(const LaunchConfig& config, std::span<const Argument> arguments) const {
  const DeviceScope scope(config.stream, config.device);
  const Function& function = state_->function(scope);
  function.check(arguments);
  std::array<const void*, 512> addresses;
  if (arguments.size() > addresses.size())
    reject("a kernel takes at most {} arguments; gather them in a struct", addresses.size());
  std::ranges::transform(arguments, addresses.begin(), &Argument::address);
  LaunchConfig allowed = config;
  allowed.dependent_launch &= state_->engine->config.dependent_launch;
  function.launch(scope, allowed, addresses.data());
}

KernelInfo Kernel::preload(int device) const {
  const DeviceScope scope(nullptr, device);
  const Function& function = state_->function(scope);
  function.preload(scope);
  return function.info();
}

KernelInfo Kernel::compile(std::string_view arch) const {
  const Request request(state_->program, Arch::parse(arch));
  return info_of(state_->engine->fetcher.resolve(request, state_->planner(), {}));
}

}  // namespace fusejit
