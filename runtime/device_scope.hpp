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
  DeviceScope(Stream stream, int ordinal);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  const Driver& driver() const { return driver_; }
  const Device& device() const { return *device_; }

 private:
  /// A member with a destructor, so that the context is restored when the constructor throws.
  struct Pushed {
    const Driver* driver = nullptr;
    ~Pushed() {
      CUcontext popped = nullptr;
      if (driver != nullptr) driver->pop_context(&popped);
    }
  };

  void push(CUcontext context);
  int ordinal_of_current_context() const;

  const Driver& driver_ = Driver::get();
  const Device* device_ = nullptr;
  Pushed pushed_;
};

}  // namespace fusejit
