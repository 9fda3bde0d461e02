/// Compiles in worker processes. Threads level off at about half the rate, because NVRTC holds
/// process-wide locks, and a compiler crash takes down only its own kernel.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "deploy/job.hpp"

namespace fusejit::cli {

/// Runs work(0) ... work(count - 1) in up to `workers` forked processes, and calls `done` in this
/// one as each ends. On SIGINT or SIGTERM it kills the workers and returns that signal.
std::optional<int> run_in_workers(std::size_t count, unsigned workers,
                                  const std::function<Outcome(std::size_t)>& work,
                                  const std::function<void(std::size_t, Outcome)>& done);

}  // namespace fusejit::cli
