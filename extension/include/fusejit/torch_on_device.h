/// What torch's own device code needs under NVRTC, from headers that a device half leaves out.
namespace c10 {
template <class T>
class ArrayRef;
using IntArrayRef = ArrayRef<int64_t>;
}  // namespace c10

// Kernels may be given classes that hold or extend these, so they have the layout of torch's.
namespace at {
using namespace c10;

class Tensor {
  void* impl_;
};
}  // namespace at

namespace torch {
using namespace at;

class CustomClassHolder {
  __device__ virtual void release_resources() {}
  unsigned long long counts_;
};
}  // namespace torch

// The C library's macros have been expanded in it.
#define __assert_fail(text, file, line, function) \
  __assertfail(text, file, line, function, sizeof(char))
#define __builtin_huge_val() HUGE_VAL
#define __builtin_huge_valf() INFINITY
#define __builtin_inff() INFINITY
#define __builtin_nanf(payload) NAN
