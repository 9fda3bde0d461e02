/// The CUDA driver's functions and devices, opened on first need.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include <cuda.h>

#include "support/arch.hpp"
#include "support/shared_library.hpp"

namespace fusejit {

struct Device {
  static constexpr int max_count = 64;

  int ordinal = 0;
  CUdevice handle = 0;
  Arch arch;
  std::string name;
  int multiprocessors = 0;
  int max_shared_bytes = 0;  ///< Per block, after opting in.
  mutable std::atomic<CUcontext> primary = nullptr;
  mutable std::atomic<unsigned long long> last_context_id =
      ~0ULL;  ///< Saves asking for its device.
};

struct Driver {
  /// Loads and initialises the driver on first use. After that, one atomic read.
  static const Driver& get() {
    const Driver* driver = instance.load(std::memory_order_acquire);
    if (driver != nullptr) [[likely]]
      return *driver;
    return open();
  }

  static bool is_open() { return instance.load(std::memory_order_acquire) != nullptr; }

  /// What `version` would be. It does not initialise CUDA, so the process can still fork.
  static int installed_version();

  /// Throws ErrorKind::driver unless `result` is success. `action` completes "cannot ...".
  void check(CUresult result, const char* action) const {
    if (result != CUDA_SUCCESS) fail_to(action, result);
  }
  [[noreturn]] void fail_to(const char* action, CUresult result) const;
  std::string explain(CUresult result) const;

  const Device& device(int ordinal) const;

  /// The context that the CUDA runtime API uses on `device`. Once retained, it is kept.
  CUcontext primary_context(const Device& device) const;

  SharedLibrary library;
  int version = 0;  ///< The newest CUDA that it supports: 13000 for 13.0.
  std::vector<Device> devices = {};

  FUSEJIT_IMPORT(init, cuInit);
  FUSEJIT_IMPORT(get_version, cuDriverGetVersion);
  FUSEJIT_IMPORT(error_name, cuGetErrorName);
  FUSEJIT_IMPORT(error_string, cuGetErrorString);
  FUSEJIT_IMPORT(device_count, cuDeviceGetCount);
  FUSEJIT_IMPORT(device_get, cuDeviceGet);
  FUSEJIT_IMPORT(device_name, cuDeviceGetName);
  FUSEJIT_IMPORT(device_attribute, cuDeviceGetAttribute);
  FUSEJIT_IMPORT(retain_primary, cuDevicePrimaryCtxRetain);
  FUSEJIT_IMPORT(current_context, cuCtxGetCurrent);
  FUSEJIT_IMPORT(context_id, cuCtxGetId);
  FUSEJIT_IMPORT(context_device, cuCtxGetDevice);
  FUSEJIT_IMPORT(push_context, cuCtxPushCurrent_v2);
  FUSEJIT_IMPORT(pop_context, cuCtxPopCurrent_v2);
  FUSEJIT_IMPORT(stream_context, cuStreamGetCtx);
  FUSEJIT_IMPORT(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  FUSEJIT_IMPORT(load_library, cuLibraryLoadData);
  FUSEJIT_IMPORT(library_kernel, cuLibraryGetKernel);
  FUSEJIT_IMPORT(kernel_function, cuKernelGetFunction);
  FUSEJIT_IMPORT(set_kernel_attribute, cuKernelSetAttribute);
  FUSEJIT_IMPORT(load_function, cuFuncLoad);
  FUSEJIT_IMPORT(launch, cuLaunchKernelEx);

 private:
  static const Driver& open();
  static inline constinit std::atomic<const Driver*> instance = nullptr;
};

/// Lets this thread allocate and free while a graph is being captured.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) {
    driver_.check(driver_.exchange_capture_mode(&mode_), "relax the capture mode");
  }
  ~RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace fusejit
