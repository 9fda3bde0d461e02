#pragma once

#include <bit>
#include <future>
#include <map>
#include <mutex>
#include <type_traits>

#include "fusejit/engine.hpp"
#include "runtime/fetcher.hpp"
#include "runtime/function.hpp"
#include "runtime/function_table.hpp"

namespace fusejit {

/// What an Engine and its Kernels share. It joins the fetcher to the driver.
class EngineState {
 public:
  EngineState(Config settled, Fetcher::Observer observer);

  /// The hot path of a built-in op: one hash and one lookup. Null on a miss.
  template <class Spec>
  const Function* find(const DeviceScope& scope, const Spec& spec,
                       Program (*plan)(const Spec&, Arch)) {
    const Function* found = table_.find(family_of(scope, plan), bytes_of(spec));
    if (found != nullptr) tally.memory_hits.increment();
    return found;
  }

  /// Loads what find() missed, and checks the op's arguments against it.
  template <class Spec>
  [[gnu::cold, gnu::noinline]] const Function& add(const DeviceScope& scope, const Spec& spec,
                                                   Program (*plan)(const Spec&, Arch),
                                                   std::span<const Argument> arguments) {
    const Function& loaded = load(scope, [&](Arch arch) { return plan(spec, arch); });
    loaded.check(arguments);
    table_.insert(family_of(scope, plan), bytes_of(spec), loaded);
    return loaded;
  }

  /// The slow path. Threads that want the same kernel share one attempt, and its failure; threads
  /// that want other kernels do not wait for it.
  const Function& load(const DeviceScope& scope, const Planner& plan);

  const Config config;
  Tally tally;
  Fetcher fetcher;

 private:
  template <class Spec>
  static std::string_view bytes_of(const Spec& spec) {
    static_assert(std::has_unique_object_representations_v<Spec>,
                  "a Spec is compared byte by byte: it must have no padding and no float");
    return {reinterpret_cast<const char*>(&spec), sizeof spec};
  }

  /// The planner's address names the op, and leaves the top byte free for the device.
  template <class Plan>
  static std::uint64_t family_of(const DeviceScope& scope, Plan* plan) {
    return std::bit_cast<std::uintptr_t>(plan) ^ static_cast<std::uint64_t>(scope.device().ordinal)
                                                     << 56;
  }

  struct Loaded {
    const Function& function;
    std::vector<ToolkitHeader> toolkit_headers;
  };

  Loaded fetch_and_load(const DeviceScope& scope, const Request& request, const Planner& plan);

  FunctionTable table_;
  std::mutex mutex_;
  std::map<Digest, std::shared_future<Loaded>> attempts_;  ///< Running or successful.
};

inline EngineState& state_of(const Engine& engine) { return *engine.state_; }

}  // namespace fusejit
