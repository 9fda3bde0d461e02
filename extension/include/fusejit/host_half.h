/// What the host half of a split source starts with: the things that nvcc would supply.
#ifndef FUSEJIT_HOST_HALF_H
#define FUSEJIT_HOST_HALF_H

#include <algorithm>
#include <cassert>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <typeinfo>

#include <cuda_runtime.h>
#include <math.h>
#include <stdlib.h>

// The toolkit's headers define the other annotations as nothing.
#undef __cluster_dims__
#undef __launch_bounds__
#undef __maxnreg__
#undef __noinline__
#define __cluster_dims__(...)
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __noinline__

/// Its mangled name, found in the object file, says which kernel the device half must provide.
template <int unit, class Signature, Signature kernel, std::size_t... parameter_sizes>
struct fusejit_kernel {};

#pragma GCC visibility push(hidden)  // Two extensions never share these.
namespace fusejit::kernels {

/// k<<<a, b>>>(x) becomes configure(a, b) ? void() : k(x). It always gives false.
bool configure(dim3 grid, dim3 block, std::size_t shared_bytes = 0, cudaStream_t stream = nullptr);

/// Launches the kernel that `stub` stands for, as last configured.
void launch_stub(const void* stub, const void* const* arguments);

bool enrol(const void* stub, const char* name);
/// `copy` is the host's, which stands for a variable on the device as a stub does for a kernel.
bool enrol_variable(const volatile void* copy, int unit, const char* name);

template <int unit, auto stub, class... Parameters>
bool enrol_stub() {
  return enrol(reinterpret_cast<const void*>(stub),
               typeid(fusejit_kernel<unit, decltype(stub), stub, sizeof(Parameters)...>).name());
}

template <int unit, auto stub, class... Parameters>
inline bool enrolled = enrol_stub<unit, stub, Parameters...>();

/// The type of a kernel with these parameters. It tells the kernel from its overloads.
template <class... Parameters>
auto signature(Parameters...) -> void (*)(Parameters...);

/// The whole body of a kernel's stub, which takes the kernel's place in the host half.
template <int unit, auto stub, class... Parameters>
void launch(Parameters... arguments) {
  // A static initializer may launch it before `enrolled` is set.
  if (!enrolled<unit, stub, Parameters...>) enrol_stub<unit, stub, Parameters...>();
  const void* const addresses[] = {std::addressof(arguments)..., nullptr};
  launch_stub(reinterpret_cast<const void*>(stub), addresses);
}

}  // namespace fusejit::kernels
#pragma GCC visibility pop

// Only named here, for the sake of using-directives.
namespace cooperative_groups {}
namespace cub {}
namespace nvcuda::wmma {}

#define FUSEJIT_MIN_MAX(Result, A, B, least, most)                                              \
  inline Result min(A a, B b) { return least(static_cast<Result>(a), static_cast<Result>(b)); } \
  inline Result max(A a, B b) { return most(static_cast<Result>(a), static_cast<Result>(b)); }
#define FUSEJIT_PAIRS(Narrow, Wide, least, most)       \
  FUSEJIT_MIN_MAX(Narrow, Narrow, Narrow, least, most) \
  FUSEJIT_MIN_MAX(Wide, Wide, Wide, least, most)       \
  FUSEJIT_MIN_MAX(Wide, Narrow, Wide, least, most)     \
  FUSEJIT_MIN_MAX(Wide, Wide, Narrow, least, most)
FUSEJIT_PAIRS(int, unsigned, std::min, std::max)
FUSEJIT_PAIRS(long, unsigned long, std::min, std::max)
FUSEJIT_PAIRS(long long, unsigned long long, std::min, std::max)
FUSEJIT_PAIRS(float, double, std::fmin, std::fmax)
#undef FUSEJIT_PAIRS
#undef FUSEJIT_MIN_MAX

inline double rsqrt(double x) { return 1.0 / std::sqrt(x); }
inline float rsqrtf(float x) { return static_cast<float>(rsqrt(static_cast<double>(x))); }
inline float rsqrt(float x) { return rsqrtf(x); }

// cuda_runtime.h has these overloads for nvcc alone.
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel* kernel) {
  return cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel));
}

template <class Kernel>
cudaError_t cudaFuncSetCacheConfig(Kernel* kernel, cudaFuncCache preference) {
  return cudaFuncSetCacheConfig(reinterpret_cast<const void*>(kernel), preference);
}

template <class Kernel>
cudaError_t cudaFuncSetSharedMemConfig(Kernel* kernel, cudaSharedMemConfig bank_size) {
  return cudaFuncSetSharedMemConfig(reinterpret_cast<const void*>(kernel), bank_size);
}

template <class T>
cudaError_t cudaMemcpyToSymbol(const T& variable, const void* from, size_t bytes, size_t offset = 0,
                               cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
  return cudaMemcpyToSymbol(static_cast<const void*>(&variable), from, bytes, offset, kind);
}

template <class T>
cudaError_t cudaMemcpyToSymbolAsync(const T& variable, const void* from, size_t bytes,
                                    size_t offset = 0, cudaMemcpyKind kind = cudaMemcpyHostToDevice,
                                    cudaStream_t stream = nullptr) {
  return cudaMemcpyToSymbolAsync(static_cast<const void*>(&variable), from, bytes, offset, kind,
                                 stream);
}

template <class T>
cudaError_t cudaMemcpyFromSymbol(void* to, const T& variable, size_t bytes, size_t offset = 0,
                                 cudaMemcpyKind kind = cudaMemcpyDeviceToHost) {
  return cudaMemcpyFromSymbol(to, static_cast<const void*>(&variable), bytes, offset, kind);
}

template <class T>
cudaError_t cudaMemcpyFromSymbolAsync(void* to, const T& variable, size_t bytes, size_t offset = 0,
                                      cudaMemcpyKind kind = cudaMemcpyDeviceToHost,
                                      cudaStream_t stream = nullptr) {
  return cudaMemcpyFromSymbolAsync(to, static_cast<const void*>(&variable), bytes, offset, kind,
                                   stream);
}

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, const T& variable) {
  return cudaGetSymbolAddress(address, static_cast<const void*>(&variable));
}

template <class T>
cudaError_t cudaGetSymbolSize(size_t* bytes, const T& variable) {
  return cudaGetSymbolSize(bytes, static_cast<const void*>(&variable));
}

#endif
