// torch's current device, stream and cuBLAS handle.
#include <map>

#include <fusejit/aten/cuda.h>

#include "python.h"

namespace fusejit::aten::cuda {

void check_result(cudaError_t result) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // So that a later check does not report it again.
  AT_ERROR("CUDA error: ", cudaGetErrorString(result));
}

DeviceIndex current_device() {
  return static_cast<DeviceIndex>(python::to_integer(python::call("_cuda_getDevice", {})));
}

CUDAStream getCurrentCUDAStream(DeviceIndex device) {
  const std::int64_t index{device == -1 ? current_device() : device};
  return CUDAStream(reinterpret_cast<cudaStream_t>(
      python::to_integer(python::call("_cuda_getCurrentRawStream", {index}))));
}

void CUDAStream::synchronize() const { check_result(cudaStreamSynchronize(stream_)); }

void synchronize() { check_result(cudaDeviceSynchronize()); }

cublasContext* getCurrentCUDABlasHandle() {
  return reinterpret_cast<cublasContext*>(
      python::to_integer(python::call("_cuda_getCurrentBlasHandle", {})));
}

cudaDeviceProp* getDeviceProperties(DeviceIndex device) {
  static auto& known = *new std::map<DeviceIndex, cudaDeviceProp>;
  if (device == -1) device = current_device();
  if (known.count(device) == 0) {
    cudaDeviceProp properties{};
    check_result(cudaGetDeviceProperties(&properties, device));
    known[device] = properties;
  }
  return &known[device];
}

OptionalCUDAGuard::OptionalCUDAGuard(optional<Device> device) {
  if (!device) return;
  TORCH_CHECK(device->is_cuda(), "CUDAGuard needs a CUDA device, not ", *device);
  previous_ = device->has_index() ? python::to_integer(python::call(
                                        "_cuda_exchangeDevice", {std::int64_t{device->index()}}))
                                  : current_device();
}

OptionalCUDAGuard::~OptionalCUDAGuard() {
  if (previous_ < 0) return;
  try {
    python::call("_cuda_maybeExchangeDevice", {previous_});
  } catch (const Error& error) {  // After a kernel's fault, every call fails.
    error.raise();
    PyErr_WriteUnraisable(nullptr);
  }
}

}  // namespace fusejit::aten::cuda
