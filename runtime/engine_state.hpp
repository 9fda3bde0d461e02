#pragma once

#include <future>
#include <map>
#include <mutex>

#include "fusejit/engine.hpp"
#include "runtime/concurrent_table.hpp"
#include "runtime/fetcher.hpp"
#include "runtime/function.hpp"

namespace fusejit {

/// What an Engine and its Kernels share. It joins the fetcher to the driver.
class EngineState {
 public:
  EngineState(Config settled, Fetcher::Observer observer);

  /// The hot path of an op: one hash and one lookup. `family` has its top byte free, for the
  /// device. Null on a miss.
  const Function* find(const DeviceScope& scope, std::uint64_t family, std::string_view key) {
    const Function* const* found = table_.find(on_device(scope, family), key);
    if (found == nullptr) return nullptr;
    tally.memory_hits.increment();
    return *found;
  }

  /// Loads what find() missed, and checks the op's arguments against it if those are known yet.
  const Function& add(const DeviceScope& scope, std::uint64_t family, std::string_view key,
                      std::optional<std::span<const Argument>> arguments, const Planner& plan) {
    const Function& loaded = load(scope, plan);
    if (arguments) loaded.check(*arguments);
    table_.insert(on_device(scope, family), key, &loaded);
    return loaded;
  }

  /// The slow path. Threads that want the same kernel share one attempt, and its failure; threads
  /// that want other kernels do not wait for it.
  const Function& load(const DeviceScope& scope, const Planner& plan);

  const Config config;
  Tally tally;
  Fetcher fetcher;

 private:
  static std::uint64_t on_device(const DeviceScope& scope, std::uint64_t family) {
    return family ^ static_cast<std::uint64_t>(scope.device().ordinal) << 56;
  }

  struct Loaded {
    const Function& function;
    std::vector<ToolkitHeader> toolkit_headers;
  };

  Loaded fetch_and_load(const DeviceScope& scope, const Request& request, const Planner& plan);

  ConcurrentTable<const Function*> table_;
  std::mutex mutex_;
  std::map<Digest, std::shared_future<Loaded>> attempts_;  ///< Running or successful.
};

inline EngineState& state_of(const Engine& engine) { return *engine.state_; }

}  // namespace fusejit
