/// The macros that device code shares with host code.
#ifndef FUSEJIT_ATEN_MACROS_H
#define FUSEJIT_ATEN_MACROS_H

#ifdef __CUDACC__
#define C10_HOST __host__
#define C10_DEVICE __device__
#define C10_HOST_DEVICE __host__ __device__
#else
#define C10_HOST
#define C10_DEVICE
#define C10_HOST_DEVICE
#endif

#define C10_WARP_SIZE 32
#define C10_RESTRICT __restrict
#define C10_UNUSED [[maybe_unused]]
#define C10_LIKELY(condition) (__builtin_expect(static_cast<bool>(condition), 1))
#define C10_UNLIKELY(condition) (__builtin_expect(static_cast<bool>(condition), 0))

// These hold even under NDEBUG.
#ifdef __CUDA_ARCH__
#define CUDA_KERNEL_ASSERT(condition) \
  if (!(condition)) __assertfail(#condition, __FILE__, __LINE__, __func__, sizeof(char));
#else
#define CUDA_KERNEL_ASSERT(condition) \
  if (!(condition)) __builtin_abort();
#endif

/// All that torch declares in at, c10 and torch is in this one namespace. So no symbol of an
/// extension can bind to the real libtorch, which is in the same process.
namespace fusejit::aten {
class Tensor;
namespace indexing {}
}  // namespace fusejit::aten

namespace at {
using namespace fusejit::aten;
}
namespace c10 {
using namespace fusejit::aten;
}
namespace torch {
using namespace fusejit::aten;
}

#endif
