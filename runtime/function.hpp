#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "cache/entry.hpp"
#include "fusejit/kernel.hpp"
#include "runtime/device_scope.hpp"
#include "runtime/parameter.hpp"

namespace fusejit {

KernelInfo info_of(const Entry& entry);

/// A kernel that the driver has loaded. It runs in any context on a device of its architecture.
///
/// It is never unloaded, since a CUDA graph may hold it for as long as the process lives.
class Function {
 public:
  /// Loads a cubin, unless this process has already loaded the same one.
  static const Function& load(const DeviceScope& scope, const Entry& entry);

  void check_count(std::size_t arguments) const;

  /// Throws unless the arguments' number, sizes and kinds match the kernel's parameters.
  void check(std::span<const Argument> arguments) const;

  /// Launches with the addresses of arguments that have been checked. It takes no lock and
  /// allocates nothing, and is inline so that an op's constant settings fold away.
  void launch(const DeviceScope& scope, const LaunchConfig& config,
              const void* const* arguments) const {
    const Dim3 &grid = config.grid, &block = config.block, &cluster = config.cluster;
    check_extent("grid", grid, 0, {INT32_MAX, 65535, 65535});
    check_extent("block", block, 1, {1024, 1024, 64});
    check_extent("cluster", cluster, 1, {16, 16, 16});
    if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
    if (config.shared_bytes > 0) allow_shared_bytes(scope, config.shared_bytes);

    const auto narrow = [](auto checked) { return static_cast<unsigned>(checked); };
    std::array<CUlaunchAttribute, 2> attributes;
    unsigned count = 0;
    if (config.cooperative.value_or(false)) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
      attributes[count++].value.cooperative = 1;
    } else if (config.dependent_launch && waits_) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster.x * cluster.y * cluster.z > 1) {
      allow_cluster(scope, {grid.x, grid.y, grid.z}, {cluster.x, cluster.y, cluster.z});
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[count++].value.clusterDim = {narrow(cluster.x), narrow(cluster.y),
                                              narrow(cluster.z)};
    }
    const CUlaunchConfig launch{narrow(grid.x),
                                narrow(grid.y),
                                narrow(grid.z),
                                narrow(block.x),
                                narrow(block.y),
                                narrow(block.z),
                                narrow(config.shared_bytes),
                                config.stream,
                                attributes.data(),
                                count};
    const CUresult result =
        scope.driver().launch(&launch, in_context(scope), const_cast<void**>(arguments), nullptr);
    if (result != CUDA_SUCCESS)
      fail_launch(scope.driver(), result, launch, {cluster.x, cluster.y, cluster.z});
  }

  /// Moves the code onto the scope's device, which a first launch would otherwise wait for.
  void preload(const DeviceScope& scope) const;

  bool syncs_grid() const { return syncs_grid_; }
  const KernelInfo& info() const { return info_; }
  const std::vector<KernelParameter>& parameters() const { return parameters_; }

  /// "scale(float*, int)".
  std::string declaration() const { return name_ + '(' + signature_ + ')'; }

 private:
  /// The kernel in one context. Launching that takes the driver 0.2 us less than a CUkernel does.
  struct Instance {
    unsigned long long context_id;
    CUfunction function;
    const Instance* next;
  };

  /// A bit for each device on which a kernel attribute has been set.
  using DeviceSet = std::atomic<std::uint64_t>;

  Function(const DeviceScope& scope, const Entry& entry);

  CUfunction in_context(const DeviceScope& scope) const {
    for (const Instance* at = instances_.load(std::memory_order_acquire); at != nullptr;
         at = at->next) {
      if (at->context_id == scope.context_id()) [[likely]]
        return at->function;
    }
    return add_instance(scope);
  }

  void check_extent(const char* what, const Dim3& extent, int least, const Dim3& most) const {
    const auto fits = [least](std::int64_t value, std::int64_t limit) {
      return value >= least && value <= limit;
    };
    if (!fits(extent.x, most.x) || !fits(extent.y, most.y) || !fits(extent.z, most.z)) {
      reject_extent(what, {extent.x, extent.y, extent.z}, least, {most.x, most.y, most.z});
    }
  }

  CUfunction add_instance(const DeviceScope& scope) const;
  void opt_in(const DeviceScope& scope, CUfunction_attribute attribute, int value,
              DeviceSet& done) const;
  void allow_shared_bytes(const DeviceScope& scope, std::size_t bytes) const;
  void allow_cluster(const DeviceScope& scope, Dim3 grid, Dim3 cluster) const;
  [[noreturn]] void reject_extent(const char* what, Dim3 extent, int least, Dim3 most) const;
  [[noreturn]] void fail_launch(const Driver& driver, CUresult result, const CUlaunchConfig& launch,
                                Dim3 cluster) const;

  mutable std::atomic<const Instance*> instances_ = nullptr;
  bool waits_, syncs_grid_;
  CUkernel kernel_ = nullptr;
  std::string name_;
  std::string signature_;
  std::vector<KernelParameter> parameters_;
  KernelInfo info_;
  mutable DeviceSet large_shared_ = 0;
  mutable DeviceSet large_cluster_ = 0;
};

}  // namespace fusejit
