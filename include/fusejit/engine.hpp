#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "fusejit/config.hpp"
#include "fusejit/export.hpp"
#include "fusejit/kernel.hpp"
#include "fusejit/source.hpp"

namespace fusejit {

/// Where an Engine's kernels came from, and what they cost.
struct Counters {
  std::uint64_t memory_hits = 0;               ///< Calls whose kernel was already loaded.
  std::uint64_t bundle_hits = 0;               ///< Kernels from a bundle.
  std::uint64_t disk_hits = 0;                 ///< Kernels from the disk cache.
  std::uint64_t compiles = 0;                  ///< Kernels from NVRTC.
  std::uint64_t failed_compiles = 0;           ///< Compiles that gave no kernel.
  std::chrono::nanoseconds compile_time = {};  ///< Spent in NVRTC, summed over threads.
  std::chrono::nanoseconds load_time = {};     ///< Spent handing cubins to the driver.
  std::uint64_t remote_hits = 0;               ///< Kernels from the remote cache.
};

class EngineState;

/// Finds, compiles and loads kernels. One Engine serves every thread and device, and copies of it
/// share their state. Making one loads neither NVRTC nor the driver.
class FUSEJIT_API Engine {
 public:
  /// Without a Config, it has the settings of Config::from_environment().
  Engine();
  explicit Engine(const Config& config);

  /// Specializes a user's kernel. `entry` names a `__global__` function, or an instance of a
  /// template such as "scale<T, N>". Each parameter is declared ahead of the source.
  ///
  /// The source's headers are read now, and compiled on first use. Keep the result: making it
  /// hashes the source, and launching it does not.
  Kernel kernel(const Source& source, std::string_view entry, const Params& params = {},
                const KernelOptions& options = {}) const;

  /// Adds a bundle that is in memory, which must stay there for as long as the Engine or any of its
  /// Kernels lives. Throws if it is not a bundle, or its index is damaged.
  void add_bundle(std::span<const std::byte> bytes);

  const Config& config() const;  ///< The settings that it was made with.
  Counters counters() const;     ///< The totals since it was made.

 private:
  friend EngineState& state_of(const Engine& engine);

  std::shared_ptr<EngineState> state_;
};

}  // namespace fusejit
