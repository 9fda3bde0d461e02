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
/// Mark the calling op [[gnu::flatten]], so that its whole hot path is one run of code.
template <class Spec, class... Args>
void launch_op(const Engine& engine, Program (*plan)(const Spec&, Arch), const Spec& spec,
               LaunchConfig config, const Args&... args) {
  EngineState& state = state_of(engine);
  const DeviceScope scope(config.stream, config.device);
  const Function* function = state.find(scope, spec, plan);
  if (function == nullptr) [[unlikely]] {
    // An op always passes the same types, so they are checked once.
    function = &state.add(scope, spec, plan, std::array{Argument::of(args)...});
  }
  config.dependent_launch = state.config.dependent_launch;
  function->launch(scope, config, std::array<const void*, sizeof...(Args)>{&args...}.data());
}

}  // namespace fusejit
