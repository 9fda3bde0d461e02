#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "cache/entry.hpp"
#include "fusejit/kernel.hpp"
#include "runtime/device_scope.hpp"

namespace fusejit {

KernelInfo info_of(const Entry& entry);

/// A kernel that the driver has loaded. It runs in any context on a device of its architecture.
///
/// It is never unloaded, since a CUDA graph may hold it for as long as the process lives.
class Function {
 public:
  /// Loads a cubin, unless this process has already loaded the same one.
  static const Function& load(const DeviceScope& scope, const Entry& entry);

  /// Checks the arguments and launches. Takes no lock and allocates nothing.
  void launch(const DeviceScope& scope, const LaunchConfig& config,
              std::span<const Argument> arguments) const;

  /// Moves the code onto the scope's device, which a first launch would otherwise wait for.
  void preload(const DeviceScope& scope) const;

  const KernelInfo& info() const { return info_; }

 private:
  struct Parameter {
    std::size_t size;
    Argument::Kind kind;
    std::string type;
  };

  /// A bit for each device on which a kernel attribute has been set.
  using DeviceSet = std::atomic<std::uint64_t>;

  /// The kernel in one context. Launching that takes the driver 0.2 us less than a CUkernel does.
  struct Instance {
    unsigned long long context_id;
    CUfunction function;
    const Instance* next;
  };

  Function(const DeviceScope& scope, const Entry& entry);

  CUfunction in_context(const DeviceScope& scope) const;
  void check_arguments(std::span<const Argument> arguments) const;
  void opt_in(const DeviceScope& scope, CUfunction_attribute attribute, int value,
              DeviceSet& done) const;
  void allow_shared_bytes(const DeviceScope& scope, std::size_t bytes) const;

  CUkernel kernel_ = nullptr;
  std::string name_;
  std::string signature_;
  std::vector<Parameter> parameters_;
  KernelInfo info_;
  bool waits_;
  mutable std::atomic<const Instance*> instances_ = nullptr;
  mutable DeviceSet large_shared_ = 0;
  mutable DeviceSet large_cluster_ = 0;
};

}  // namespace fusejit
