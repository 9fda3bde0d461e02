#include "runtime/function.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "support/process.hpp"

namespace fusejit {
namespace {

constexpr std::size_t default_shared_limit = 48 << 10;
constexpr std::int64_t portable_cluster_limit = 8;

bool fits(const Argument& argument, std::size_t size, Argument::Kind kind) {
  using enum Argument::Kind;
  // A CUdeviceptr is an integer, so an integer of the right size may stand for a pointer.
  return argument.size == size && (argument.kind == kind || argument.kind == other ||
                                   kind == other || (kind == pointer && argument.kind == integer));
}

std::string to_text(const Dim3& extent) {
  return formatted("({}, {}, {})", extent.x, extent.y, extent.z);
}

}  // namespace

KernelInfo info_of(const Entry& entry) {
  return {hex(entry.key.id()), entry.binary.symbol, entry.binary.resources, entry.binary.log};
}

const Function& Function::load(const DeviceScope& scope, const Entry& entry) {
  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  static auto& loaded = *new std::map<std::pair<Digest, std::uint64_t>, const Function*>;

  const std::scoped_lock lock(mutex);
  const Function*& function = loaded[{entry.key.id(), checksum(entry.binary.cubin)}];
  if (function == nullptr) function = new Function(scope, entry);
  return *function;
}

Function::Function(const DeviceScope& scope, const Entry& entry)
    : waits_(entry.binary.waits),
      syncs_grid_(entry.binary.syncs_grid),
      name_(entry.key["name"]),
      signature_(entry.binary.signature),
      parameters_(parameters_of(entry.binary)),
      info_(info_of(entry)) {
  const Driver& driver = scope.driver();
  CUlibrary library = nullptr;
  CUresult result = driver.load_library(&library, entry.binary.cubin.data(), nullptr, nullptr, 0,
                                        nullptr, nullptr, 0);
  if (result == CUDA_SUCCESS)
    result = driver.library_kernel(&kernel_, library, info_.symbol.c_str());
  if (result != CUDA_SUCCESS) {
    fail(ErrorKind::driver, "cannot load {}, built for {} by {}, on {}: {}", name_,
         entry.key["arch"], entry.binary.compiler.name(), scope.device().name,
         driver.explain(result));
  }
}

CUfunction Function::add_instance(const DeviceScope& scope) const {
  const Driver& driver = scope.driver();
  CUfunction function = nullptr;
  driver.check(driver.kernel_function(&function, kernel_), "load the kernel onto the device");
  auto* added = new Instance{scope.context_id(), function, instances_};
  while (!instances_.compare_exchange_weak(added->next, added)) {
  }
  return function;
}

void Function::check_count(std::size_t arguments) const {
  if (arguments != parameters_.size()) {
    reject("{} takes {} argument(s), but was given {}", declaration(), parameters_.size(),
           arguments);
  }
}

void Function::check(std::span<const Argument> arguments) const {
  check_count(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const KernelParameter& parameter = parameters_[i];
    if (fits(arguments[i], parameter.size, parameter.kind)) continue;
    constexpr std::array kinds{"a value", "a pointer", "an integer", "a floating-point number"};
    reject("{}: argument {} is {} of {} bytes, but the kernel takes {} of {} bytes", declaration(),
           i + 1, kinds.at(static_cast<std::size_t>(arguments[i].kind)), arguments[i].size,
           parameter.type, parameter.size);
  }
}

void Function::opt_in(const DeviceScope& scope, CUfunction_attribute attribute, int value,
                      DeviceSet& done) const {
  const std::uint64_t bit = std::uint64_t{1} << scope.device().ordinal;
  if ((done & bit) != 0) return;
  const Driver& driver = scope.driver();
  driver.check(driver.set_kernel_attribute(attribute, value, kernel_, scope.device().handle),
               "raise the kernel's launch limits");
  done |= bit;
}

void Function::allow_shared_bytes(const DeviceScope& scope, std::size_t bytes) const {
  const int fixed = info_.resources.shared_bytes;
  const int most = scope.device().max_shared_bytes - fixed;
  if (bytes > static_cast<std::size_t>(most)) {
    reject("{}: shared_bytes is {}, but {} allows this kernel at most {}", name_, bytes,
           scope.device().name, most);
  }
  // Always to the limit, so that threads which want different amounts cannot undo each other.
  if (bytes + static_cast<std::size_t>(fixed) > default_shared_limit) {
    opt_in(scope, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most, large_shared_);
  }
}

void Function::allow_cluster(const DeviceScope& scope, Dim3 grid, Dim3 cluster) const {
  const Device& device = scope.device();
  if (device.arch.number < 90) {
    reject("{}: clusters need sm_90 or later, and {} is {}", name_, device.name,
           device.arch.name());
  }
  if (grid.x % cluster.x != 0 || grid.y % cluster.y != 0 || grid.z % cluster.z != 0) {
    reject("{}: the grid {} is not a multiple of the cluster {}", name_, to_text(grid),
           to_text(cluster));
  }
  if (cluster.x * cluster.y * cluster.z > portable_cluster_limit) {
    opt_in(scope, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1, large_cluster_);
  }
}

void Function::reject_extent(const char* what, Dim3 extent, int least, Dim3 most) const {
  reject("{}: the {} is {}; each extent must be from {} up to {}", name_, what, to_text(extent),
         least, to_text(most));
}

void Function::fail_launch(const Driver& driver, CUresult result, const CUlaunchConfig& launch,
                           Dim3 cluster) const {
  if (result == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE) {
    reject(
        "{}: the grid {} has more blocks than the GPU holds at once, as a cooperative launch "
        "needs; use fewer, or set cooperative to false if this launch never syncs the grid",
        name_, to_text({launch.gridDimX, launch.gridDimY, launch.gridDimZ}));
  }
  fail(ErrorKind::driver,
       "cannot launch {} with grid {}, block {}, cluster {}, {} shared bytes and {} registers a "
       "thread: {}",
       name_, to_text({launch.gridDimX, launch.gridDimY, launch.gridDimZ}),
       to_text({launch.blockDimX, launch.blockDimY, launch.blockDimZ}), to_text(cluster),
       launch.sharedMemBytes, info_.resources.registers, driver.explain(result));
}

void Function::preload(const DeviceScope& scope) const {
  const Driver& driver = scope.driver();
  driver.check(driver.load_function(in_context(scope)), "load the kernel onto the device");
}

}  // namespace fusejit
