#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "fusejit/export.hpp"
#include "fusejit/tensor.hpp"

namespace fusejit {

/// The extent of a grid, block or cluster: `256` or `{16, 16}`.
struct Dim3 {
  std::int64_t x, y, z;

  template <std::integral X = int, std::integral Y = int, std::integral Z = int>
  constexpr Dim3(X along_x = 1, Y along_y = 1, Z along_z = 1)
      : x(static_cast<std::int64_t>(along_x)),
        y(static_cast<std::int64_t>(along_y)),
        z(static_cast<std::int64_t>(along_z)) {}
};

/// How a kernel is launched: `{.grid = rows, .block = 256, .stream = stream}`.
struct LaunchConfig {
  Dim3 grid = {};   ///< In blocks. A grid with no blocks launches nothing.
  Dim3 block = {};  ///< In threads.
  Stream stream = nullptr;
  std::size_t shared_bytes = 0;  ///< Dynamic shared memory, up to the device's limit.
  Dim3 cluster = {};             ///< In blocks. Needs sm_90 or later.

  /// Let the kernel start before the previous one in the stream ends. It takes effect only if the
  /// compiled code waits for it, with `cudaGridDependencySynchronize()` or `griddepcontrol.wait`.
  bool dependent_launch = false;

  int device = current_device;  ///< For a default stream. Otherwise it must be the stream's.

  /// Keep all blocks on the GPU at once, as `this_grid().sync()` needs, or else refuse the launch.
  /// By default, a launch is cooperative if the compiled code can reach that call.
  std::optional<bool> cooperative = {};
};

/// One launch argument: a view of a value that outlives the launch call.
struct Argument {
  enum class Kind : std::uint8_t { other, pointer, integer, floating };

  const void* address = nullptr;
  std::size_t size = 0;
  Kind kind = Kind::other;  ///< `other` matches any parameter of the same size.

  template <class T>
  static constexpr Argument of(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>, "a kernel argument is copied byte by byte");
    static_assert(!std::is_convertible_v<T, ConstTensor>, "pass tensor.data, not the tensor");
    static_assert(!std::is_array_v<T>, "pass a device pointer, or wrap the array in a struct");
    constexpr Kind kind = std::is_pointer_v<T> || std::is_null_pointer_v<T> ? Kind::pointer
                          : std::is_integral_v<T>                           ? Kind::integer
                          : std::is_floating_point_v<T>                     ? Kind::floating
                                                                            : Kind::other;
    return {static_cast<const void*>(std::addressof(value)), sizeof(T), kind};
  }
};

/// What one thread or block of a compiled kernel occupies.
struct Resources {
  int registers = 0;     ///< Per thread.
  int shared_bytes = 0;  ///< Static shared memory per block.
  int local_bytes = 0;   ///< Stack frame per thread.
  int spill_bytes = 0;   ///< Register spill stores per thread.
};

/// What compiling a kernel gave.
struct KernelInfo {
  std::string id;      ///< The hexadecimal id that `fusejit cache` shows.
  std::string symbol;  ///< The entry point's lowered name, as profilers show it.
  Resources resources;
  std::string log;  ///< The compiler's warnings.
};

/// A specialization of a user's kernel, from Engine::kernel(). Copies are cheap, may be used from
/// any thread and on any device, and may outlive the Engine.
class FUSEJIT_API Kernel {
 public:
  /// Launches the kernel, after fetching or compiling it on first use. The arguments' number,
  /// sizes and kinds must match the kernel's parameters.
  template <class... Args>
  void launch(const LaunchConfig& config, const Args&... args) const {
    const std::array<Argument, sizeof...(Args)> arguments{Argument::of(args)...};
    launch_with(config, arguments);
  }

  /// launch(), for an argument list that is only known at run time.
  void launch_with(const LaunchConfig& config, std::span<const Argument> arguments) const;

  /// Does now all that the first launch on `device` would do, except launch.
  KernelInfo preload(int device = current_device) const;

  /// Fetches or compiles the cubin for an architecture such as "sm_90". Needs no GPU.
  KernelInfo compile(std::string_view arch) const;

 private:
  friend class Engine;
  struct State;
  explicit Kernel(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace fusejit
