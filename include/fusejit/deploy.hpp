/// Getting kernels ready before they are needed.
#pragma once

#include <cstddef>
#include <future>
#include <string>
#include <vector>

#include "fusejit/engine.hpp"
#include "fusejit/export.hpp"
#include "fusejit/manifest.hpp"

namespace fusejit {

/// What warm() builds for, and with how many threads.
struct WarmOptions {
  /// Such as "sm_90". If empty: the manifest's, or else those of this machine's GPUs.
  std::vector<std::string> archs = {};

  /// How many kernels to compile at once. 0 means one per core.
  unsigned jobs = 0;
};

/// What warm() did.
struct WarmReport {
  /// A kernel that could not be compiled or stored, and why.
  struct Failure {
    std::string kernel;
    std::string message;
  };

  std::size_t compiled = 0;  ///< Kernels that had to be compiled.
  std::size_t cached = 0;    ///< Kernels that were stored already.
  std::vector<Failure> failures;
  std::size_t published = 0;    ///< Sent to the remote cache, which lacked them.
  std::size_t unpublished = 0;  ///< Not sent, because the remote failed. These are no failures.
};

/// Puts the manifest's kernels in the disk cache, unless a bundle has them, and in the remote
/// cache, whatever Config::compile says. A kernel that cannot be compiled or stored is reported,
/// and the rest go on. With the architectures given, it needs no GPU and does not initialise CUDA.
FUSEJIT_API WarmReport warm(const Engine& engine, const Manifest& manifest,
                            const WarmOptions& options = {});

/// Loads the manifest's kernels onto a device, so that no first call compiles, reads a file or
/// waits for other streams. Misses follow Config::compile. Throws the first failure.
FUSEJIT_API void preload(const Engine& engine, const Manifest& manifest,
                         int device = current_device);

/// warm() and preload() on a thread of their own. The Engine can be used meanwhile: a call that
/// needs a kernel in progress waits for that one alone. The future's destructor waits for the end.
[[nodiscard]] FUSEJIT_API std::future<WarmReport> warm_async(const Engine& engine,
                                                             const Manifest& manifest,
                                                             const WarmOptions& options = {});
[[nodiscard]] FUSEJIT_API std::future<void> preload_async(const Engine& engine,
                                                          const Manifest& manifest,
                                                          int device = current_device);

}  // namespace fusejit
