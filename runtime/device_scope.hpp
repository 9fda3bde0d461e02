#pragma once

#include "fusejit/tensor.hpp"
#include "runtime/driver.hpp"

namespace fusejit {

/// Makes the right context current for a launch, and restores the caller's afterwards.
///
/// That is the stream's own context. For a default stream it is the current context if that is on
/// the wanted device, and otherwise that device's primary context.
class DeviceScope {
 public:
  /// `ordinal` may be current_device. Throws if `stream` is on another device.
  DeviceScope(Stream stream, int ordinal) {
    CUcontext current = nullptr;
    driver_.check(driver_.current_context(&current), "read the current context");
    CUcontext owner = current;
    const bool is_default =
        stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
    if (!is_default) {
      driver_.check(driver_.stream_context(stream, &owner), "find the stream's context");
      if (owner != current) [[unlikely]]
        push(owner);
    }
    if (owner != nullptr) identify(owner);
    if (owner == nullptr || (ordinal != current_device && ordinal != device_->ordinal))
        [[unlikely]] {
      switch_to(ordinal, is_default);
    }
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  const Driver& driver() const { return driver_; }
  const Device& device() const { return *device_; }

  /// Never reused, as a context's handle is after cudaDeviceReset.
  unsigned long long context_id() const { return context_id_; }

  /// How many the context runs on: in a green context, fewer than the device has.
  int multiprocessors() const;

 private:
  /// A member with a destructor, so that the context is restored when the constructor throws.
  struct Pushed {
    const Driver* driver = nullptr;
    ~Pushed() {
      CUcontext popped = nullptr;
      if (driver != nullptr) [[unlikely]]
        driver->pop_context(&popped);
    }
  };

  void identify(CUcontext current) {
    driver_.check(driver_.context_id(current, &context_id_), "identify the context");
    for (const Device& device : driver_.devices) {
      device_ = &device;
      if (device.last_context_id.load(std::memory_order_relaxed) == context_id_) [[likely]]
        return;
    }
    ask_for_device();
  }

  void push(CUcontext context);
  void ask_for_device();
  void switch_to(int ordinal, bool stream_is_default);

  const Driver& driver_ = Driver::get();
  const Device* device_ = nullptr;
  unsigned long long context_id_ = 0;
  Pushed pushed_;
};

}  // namespace fusejit
