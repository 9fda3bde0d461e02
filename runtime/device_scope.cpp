#include "runtime/device_scope.hpp"

#include <algorithm>

namespace fusejit {

DeviceScope::DeviceScope(Stream stream, int ordinal) {
  CUcontext current = nullptr;
  driver_.check(driver_.current_context(&current), "read the current context");

  if (stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
    if (current != nullptr) {
      context_ = identify(current);
      if (ordinal == current_device || ordinal == device().ordinal) return;
    }
    // A thread that has made no CUDA call yet has no context. The runtime API would use device 0.
    current = driver_.primary_context(driver_.device(ordinal == current_device ? 0 : ordinal));
    push(current);
    context_ = identify(current);
    return;
  }

  CUcontext owner = nullptr;
  driver_.check(driver_.stream_context(stream, &owner), "find the stream's context");
  if (owner != current) push(owner);
  context_ = identify(owner);
  if (ordinal != current_device && ordinal != device().ordinal) {
    reject("the stream is on device {}, but the data is on device {}", device().ordinal, ordinal);
  }
}

void DeviceScope::push(CUcontext context) {
  driver_.check(driver_.push_context(context), "switch context");
  pushed_.driver = &driver_;
}

DeviceScope::Context DeviceScope::identify(CUcontext current) const {
  static constinit thread_local Context last;
  unsigned long long id = 0;
  driver_.check(driver_.context_id(current, &id), "identify the context");
  if (last.id == id && last.device != nullptr) [[likely]]
    return last;

  CUdevice handle = 0;
  driver_.check(driver_.context_device(&handle), "find the context's device");
  const auto device = std::ranges::find(driver_.devices, handle, &Device::handle);
  if (device == driver_.devices.end()) {
    fail(ErrorKind::driver, "only the first {} GPUs can be used", Device::max_count);
  }
  return last = {id, &*device};
}

}  // namespace fusejit
