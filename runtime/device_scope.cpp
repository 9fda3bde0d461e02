#include "runtime/device_scope.hpp"

#include <algorithm>

namespace fusejit {

int DeviceScope::multiprocessors() const {
  CUcontext context = nullptr;
  driver_.check(driver_.current_context(&context), "read the current context");
  static auto* const get_resource =
      driver_.library.function<decltype(cuCtxGetDevResource)>("cuCtxGetDevResource");
  CUdevResource resource{};
  driver_.check(get_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM),
                "count the context's multiprocessors");
  return static_cast<int>(resource.sm.smCount);
}

void DeviceScope::push(CUcontext context) {
  driver_.check(driver_.push_context(context), "switch context");
  pushed_.driver = &driver_;
}

void DeviceScope::ask_for_device() {
  CUdevice handle = 0;
  driver_.check(driver_.context_device(&handle), "find the context's device");
  const auto device = std::ranges::find(driver_.devices, handle, &Device::handle);
  if (device == driver_.devices.end()) {
    fail(ErrorKind::driver, "only the first {} GPUs can be used", Device::max_count);
  }
  device->last_context_id = context_id_;
  device_ = &*device;
}

void DeviceScope::switch_to(int ordinal, bool stream_is_default) {
  if (!stream_is_default) {
    reject("the stream is on device {}, but the data is on device {}", device_->ordinal, ordinal);
  }
  // A thread that has made no CUDA call yet has no context. The runtime API would use device 0.
  CUcontext primary =
      driver_.primary_context(driver_.device(ordinal == current_device ? 0 : ordinal));
  push(primary);
  identify(primary);
}

}  // namespace fusejit
