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
  const Device& device() const { return *context_.device; }

  /// Never reused, as a context's handle is after cudaDeviceReset.
  unsigned long long context_id() const { return context_.id; }

 private:
  /// A member with a destructor, so that the context is restored when the constructor throws.
  struct Pushed {
    const Driver* driver = nullptr;
    ~Pushed() {
      CUcontext popped = nullptr;
      if (driver != nullptr) driver->pop_context(&popped);
    }
  };

  struct Context {
    unsigned long long id = 0;
    const Device* device = nullptr;
  };

  void push(CUcontext context);
  Context identify(CUcontext current) const;

  const Driver& driver_ = Driver::get();
  Context context_;
  Pushed pushed_;
};

}  // namespace fusejit
