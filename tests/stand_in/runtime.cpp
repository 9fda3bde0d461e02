// Stands in for the few functions of the CUDA runtime that an extension's launches use, and passes
// them to the stand-in driver. It is preloaded, and takes only the driver's kernel handles.
#include <cstdint>
#include <utility>

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace {

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

CUkernel kernel_of(const void* handle) { return static_cast<CUkernel>(const_cast<void*>(handle)); }

/// The two number their errors alike.
cudaError_t noted(CUresult result) {
  return result == CUDA_SUCCESS ? cudaSuccess : last_error = static_cast<cudaError_t>(result);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cuInit(0);
  return noted(cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device));
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption*, void**,
                                unsigned, cudaLibraryOption*, void**, unsigned) {
  return noted(cuLibraryLoadData(library, code, nullptr, nullptr, 0, nullptr, nullptr, 0));
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  return noted(cuLibraryGetKernel(kernel, library, name));
}

/// The addresses 1 to 4 are on the devices 0 to 3, and all others are the host's.
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const auto device = reinterpret_cast<std::uintptr_t>(pointer) - 1;
  *attributes = {};
  attributes->type = device < 4 ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  attributes->device = device < 4 ? static_cast<int>(device) : cudaInvalidDeviceId;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return noted(cuKernelSetAttribute(static_cast<CUfunction_attribute>(attribute), value,
                                    kernel_of(kernel), current_device));
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  CUcontext context = nullptr;
  CUfunction function = nullptr;
  cuDevicePrimaryCtxRetain(&context, current_device);
  if (stream != nullptr) cuStreamGetCtx(stream, &context);
  cuCtxPushCurrent(context);
  cuKernelGetFunction(&function, kernel_of(kernel));
  const CUlaunchConfig config{
      grid.x, grid.y,  grid.z, block.x, block.y, block.z, static_cast<unsigned>(shared),
      stream, nullptr, 0};
  const CUresult result = cuLaunchKernelEx(&config, function, arguments, nullptr);
  cuCtxPopCurrent(&context);
  return noted(result);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
