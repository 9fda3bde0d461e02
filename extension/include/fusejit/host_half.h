/// What the host half of a split source starts with: the things that nvcc would supply.
#ifndef FUSEJIT_HOST_HALF_H
#define FUSEJIT_HOST_HALF_H

#include <typeinfo>

#include <fusejit/torch.h>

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
template <int unit, class Signature, Signature kernel>
struct fusejit_kernel {};

namespace fusejit::kernels {

/// k<<<a, b>>>(x) becomes configure(a, b) ? void() : k(x). It always gives false.
bool configure(dim3 grid, dim3 block, std::size_t shared_bytes = 0, cudaStream_t stream = nullptr);

/// Launches the kernel that `stub` stands for, as last configured.
void launch_stub(const void* stub, const void* const* arguments);

bool enrol(const void* stub, const char* name, std::initializer_list<std::size_t> sizes);

template <int unit, auto stub, class... Parameters>
inline const bool enrolled =
    enrol(reinterpret_cast<const void*>(stub),
          typeid(fusejit_kernel<unit, decltype(stub), stub>).name(), {sizeof(Parameters)...});

/// The type of a kernel with these parameters. It tells the kernel from its overloads.
template <class... Parameters>
auto signature(Parameters...) -> void (*)(Parameters...);

/// The whole body of a kernel's stub, which takes the kernel's place in the host half.
template <int unit, auto stub, class... Parameters>
void launch(Parameters... arguments) {
  static_cast<void>(enrolled<unit, stub, Parameters...>);
  const void* const addresses[] = {std::addressof(arguments)..., nullptr};
  launch_stub(reinterpret_cast<const void*>(stub), addresses);
}

}  // namespace fusejit::kernels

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

#endif
