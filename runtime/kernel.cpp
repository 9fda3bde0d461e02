#include "fusejit/kernel.hpp"

#include <algorithm>

#include "runtime/specialization.hpp"

namespace fusejit {

const Function& Specialization::load(const DeviceScope& scope) {
  const Function& loaded = state_of(engine_).load(scope, planner());
  slot(scope) = &loaded;
  return loaded;
}

void Specialization::launch(const DeviceScope& scope, const Function& function, LaunchConfig config,
                            std::span<const Argument> arguments) const {
  function.check(arguments);
  std::array<const void*, max_arguments> addresses;
  if (arguments.size() > addresses.size())
    reject("a kernel takes at most {} arguments; gather them in a struct", addresses.size());
  std::ranges::transform(arguments, addresses.begin(), &Argument::address);
  config.dependent_launch &= state_of(engine_).config.dependent_launch;
  config.cooperative = config.cooperative.value_or(function.syncs_grid());
  function.launch(scope, config, addresses.data());
}

KernelInfo Specialization::preload(int device) {
  const DeviceScope scope(nullptr, device);
  const Function& loaded = function(scope);
  loaded.preload(scope);
  return loaded.info();
}

KernelInfo Specialization::compile(std::string_view arch) const {
  const Request request(program_, Arch::parse(arch));
  return info_of(state_of(engine_).fetcher.resolve(request, planner(), {}));
}

struct Kernel::State : Specialization {
  using Specialization::Specialization;
};

Kernel Engine::kernel(const Source& source, std::string_view entry, const Params& params,
                      const KernelOptions& options) const {
  return Kernel(
      std::make_shared<Kernel::State>(*this, user_program(source, entry, params, options)));
}

void Kernel::launch_with(const LaunchConfig& config, std::span<const Argument> arguments) const {
  const DeviceScope scope(config.stream, config.device);
  state_->launch(scope, state_->function(scope), config, arguments);
}

KernelInfo Kernel::preload(int device) const { return state_->preload(device); }

KernelInfo Kernel::compile(std::string_view arch) const { return state_->compile(arch); }

}  // namespace fusejit
