#pragma once

#include <array>
#include <atomic>
#include <span>
#include <string_view>

#include "runtime/engine_state.hpp"

namespace fusejit {

/// A user's kernel with its parameters fixed, and what it has been loaded as on each device.
class Specialization {
 public:
  static constexpr std::size_t max_arguments = 512;

  Specialization(Engine engine, Program program)
      : engine_(std::move(engine)), program_(std::move(program)) {}

  /// Fetches or compiles it on first use.
  const Function& function(const DeviceScope& scope) {
    const Function* found = find(scope);
    return found != nullptr ? *found : load(scope);
  }

  /// The quick half of function(). Null before the first use on the scope's device.
  const Function* find(const DeviceScope& scope) {
    const Function* found = slot(scope).load(std::memory_order_acquire);
    if (found != nullptr) [[likely]]
      state_of(engine_).tally.memory_hits.increment();
    return found;
  }
  const Function& load(const DeviceScope& scope);

  /// Checks the arguments against `function`, which came from this, and launches it.
  void launch(const DeviceScope& scope, const Function& function, LaunchConfig config,
              std::span<const Argument> arguments) const;

  KernelInfo preload(int device);
  KernelInfo compile(std::string_view arch) const;

 private:
  std::atomic<const Function*>& slot(const DeviceScope& scope) {
    return by_device_[static_cast<std::size_t>(scope.device().ordinal)];
  }
  Planner planner() const {
    return [this](Arch) { return program_; };
  }

  const Engine engine_;
  const Program program_;
  std::array<std::atomic<const Function*>, Device::max_count> by_device_{};
};

}  // namespace fusejit
