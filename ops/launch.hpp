/// The last step of every op: from a Spec to a launch.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "runtime/engine_state.hpp"

namespace fusejit {

/// A float inside a Spec, which is compared byte by byte.
class SpecFloat {
 public:
  SpecFloat(float value) : bits_(std::bit_cast<std::uint32_t>(value + 0.0f)) {}  // -0 becomes 0.
  operator float() const { return std::bit_cast<float>(bits_); }

 private:
  std::uint32_t bits_;
};

/// Launches the kernel that `plan` makes of `spec`, as a dependent launch if that is allowed.
/// Mark the calling op [[gnu::flatten]]: its checks then cost half as much.
template <class Spec, class... Args>
void launch_op(const Engine& engine, Program (*plan)(const Spec&, Arch), const Spec& spec,
               LaunchConfig config, const Args&... args) {
  EngineState& state = state_of(engine);
  config.dependent_launch = state.config.dependent_launch;
  const std::array arguments{Argument::of(args)...};
  const DeviceScope scope(config.stream, config.device);
  state.function(scope, spec, plan).launch(scope, config, arguments);
}

}  // namespace fusejit
