#include "runtime/driver.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>

#include <pthread.h>

#include "support/process.hpp"

namespace fusejit {
namespace {

constexpr const char* fork_advice =
    "CUDA cannot be used in a process forked from one that had already used it; start workers "
    "with spawn or exec, or fork before the first CUDA call";

constinit std::atomic<bool> forked_after_init = false;

SharedLibrary open_library() {
  return {"libcuda.so.1", ErrorKind::driver,
          "launching kernels needs an NVIDIA GPU and driver 550 (CUDA 12.4) or later"};
}

void describe_device(const Driver& driver, int ordinal, Device& device) {
  constexpr const char* action = "query the GPU";
  device.ordinal = ordinal;
  driver.check(driver.device_get(&device.handle, ordinal), action);
  std::array<char, 256> name{};
  driver.check(driver.device_name(name.data(), name.size() - 1, device.handle), action);
  device.name = name.data();
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    driver.check(driver.device_attribute(&value, which, device.handle), action);
    return value;
  };
  device.arch = {10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                 attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)};
  device.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  device.max_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
}

}  // namespace

const Driver& Driver::open() {
  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (const Driver* opened = instance) return *opened;
  if (forked_after_init) fail(ErrorKind::driver, "{}", fork_advice);

  std::unique_ptr<Driver> driver(new Driver{open_library()});
  driver->check(driver->init(0), "initialise CUDA");
  driver->check(driver->get_version(&driver->version), "read the driver's version");
  int count = 0;
  driver->check(driver->device_count(&count), "count the GPUs");
  driver->devices =
      std::vector<Device>(static_cast<std::size_t>(std::min(count, Device::max_count)));
  for (int ordinal = 0; Device & device : driver->devices)
    describe_device(*driver, ordinal++, device);

  pthread_atfork(nullptr, nullptr, [] {
    forked_after_init = true;
    instance = nullptr;
  });
  instance = driver.release();
  return *instance;
}

int Driver::installed_version() {
  if (is_open()) return get().version;
  const Driver driver{open_library()};
  int version = 0;
  driver.check(driver.get_version(&version), "read the driver's version");
  return version;
}

void Driver::fail_to(const char* action, CUresult result) const {
  fail(ErrorKind::driver, "cannot {}: {}", action, explain(result));
}

std::string Driver::explain(CUresult result) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (error_name(result, &name) != CUDA_SUCCESS || error_string(result, &meaning) != CUDA_SUCCESS) {
    return formatted("CUDA error {}", static_cast<int>(result));
  }
  const std::string text = formatted("{} ({})", meaning, name);
  return result == CUDA_ERROR_NOT_INITIALIZED ? formatted("{}. {}", text, fork_advice) : text;
}

const Device& Driver::device(int ordinal) const {
  const auto index = static_cast<std::size_t>(ordinal);
  if (index >= devices.size()) {
    reject("there is no device {}: this process sees {} GPU(s)", ordinal, devices.size());
  }
  return devices[index];
}

CUcontext Driver::primary_context(const Device& device) const {
  CUcontext context = device.primary;
  if (context == nullptr) {
    check(retain_primary(&context, device.handle), "create a context");
    device.primary = context;
  }
  return context;
}

}  // namespace fusejit
