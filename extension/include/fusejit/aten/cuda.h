/// torch's current device, stream and cuBLAS handle.
#ifndef FUSEJIT_ATEN_CUDA_H
#define FUSEJIT_ATEN_CUDA_H

#include <cuda_runtime.h>
#include <fusejit/aten/tensor.h>

struct cublasContext;

namespace fusejit::aten::cuda {

class CUDAStream {
 public:
  explicit CUDAStream(cudaStream_t stream) : stream_(stream) {}
  cudaStream_t stream() const { return stream_; }
  operator cudaStream_t() const { return stream_; }
  void synchronize() const;

 private:
  cudaStream_t stream_;
};

CUDAStream getCurrentCUDAStream(DeviceIndex device = -1);
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return CUDAStream(nullptr); }
cublasContext* getCurrentCUDABlasHandle();
DeviceIndex current_device();
cudaDeviceProp* getDeviceProperties(DeviceIndex device);
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(-1); }

/// Makes a device current while it lives.
class OptionalCUDAGuard {
 public:
  OptionalCUDAGuard() = default;
  explicit OptionalCUDAGuard(optional<Device> device);
  explicit OptionalCUDAGuard(DeviceIndex device) : OptionalCUDAGuard(Device(kCUDA, device)) {}
  OptionalCUDAGuard(const OptionalCUDAGuard&) = delete;
  OptionalCUDAGuard& operator=(const OptionalCUDAGuard&) = delete;
  ~OptionalCUDAGuard();

 private:
  std::int64_t previous_ = -1;
};

using CUDAGuard = OptionalCUDAGuard;

void check_result(cudaError_t result);
void synchronize();

}  // namespace fusejit::aten::cuda

namespace fusejit::aten {

/// Leaves the current device alone for a CPU tensor.
class OptionalDeviceGuard {
 public:
  explicit OptionalDeviceGuard(optional<Device> device)
      : guard_(device && device->is_cuda() ? device : nullopt) {}

 private:
  cuda::OptionalCUDAGuard guard_;
};

using DeviceGuard = OptionalDeviceGuard;

}  // namespace fusejit::aten

#define C10_CUDA_CHECK(...) ::fusejit::aten::cuda::check_result(__VA_ARGS__)
#define AT_CUDA_CHECK(...) C10_CUDA_CHECK(__VA_ARGS__)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())

#endif
