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

struct Geometry {
  Dim3 grid, block;
  std::size_t shared_bytes = 0;
};

/// Holds the right context while an op launches its kernels. Mark the op [[gnu::flatten]], so that
/// its whole hot path is one run of code.
class OpLauncher {
 public:
  OpLauncher(const Engine& engine, Stream stream, int device)
      : state_(state_of(engine)), stream_(stream), scope_(stream, device) {}

  const Device& device() const { return scope_.device(); }
  const DeviceScope& scope() const { return scope_; }
  const Config& config() const { return state_.config; }
  Stream stream() const { return stream_; }

  /// Launches the kernel that `plan` makes of `spec`, as a dependent launch if that is allowed.
  template <class Spec, class... Args>
  void launch(Program (*plan)(const Spec&, Arch), const Spec& spec, const Geometry& geometry,
              const Args&... args) const {
    const Function* function = state_.find(scope_, spec, plan);
    if (function == nullptr) [[unlikely]] {
      // An op always passes the same types, so they are checked once.
      function = &state_.add(scope_, spec, plan, std::array{Argument::of(args)...});
    }
    function->launch(scope_,
                     {.grid = geometry.grid,
                      .block = geometry.block,
                      .stream = stream_,
                      .shared_bytes = geometry.shared_bytes,
                      .dependent_launch = state_.config.dependent_launch},
                     std::array<const void*, sizeof...(Args)>{&args...}.data());
  }

 private:
  EngineState& state_;
  Stream stream_;
  DeviceScope scope_;
};

}  // namespace fusejit
