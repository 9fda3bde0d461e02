#include "runtime/device_scope.hpp"

namespace fusejit {

DeviceScope::DeviceScope(Stream stream, int ordinal) {
  CUcontext current = nullptr;
  driver_.check(driver_.current_context(&current), "read the current context");

  if (stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
    // A thread that has made no CUDA call yet has no context. The runtime API would use device 0.
    const int present = current != nullptr ? ordinal_of_current_context() : 0;
    device_ = &driver_.device(ordinal == current_device ? present : ordinal);
    if (current == nullptr || device_->ordinal != present) push(driver_.primary_context(*device_));
    return;
  }

  CUcontext owner = nullptr;
  driver_.check(driver_.stream_context(stream, &owner), "find the stream's context");
  if (owner != current) push(owner);
  device_ = &driver_.device(ordinal_of_current_context());
  if (ordinal != current_device && ordinal != device_->ordinal) {
    reject("the stream is on device {}, but the data is on device {}", device_->ordinal, ordinal);
  }
}

void DeviceScope::push(CUcontext context) {
  driver_.check(driver_.push_context(context), "switch context");
  pushed_.driver = &driver_;
}

int DeviceScope::ordinal_of_current_context() const {
  CUdevice handle = 0;
  driver_.check(driver_.context_device(&handle), "find the context's device");
  for (const Device& device : driver_.devices) {
    if (device.handle == handle) return device.ordinal;
  }
  fail(ErrorKind::driver, "only the first {} GPUs can be used", Device::max_count);
}

}  // namespace fusejit
