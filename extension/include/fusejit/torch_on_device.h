/// What torch's own device code needs under NVRTC, from headers that a device half leaves out.
namespace c10 {
template <class T>
class ArrayRef;
using IntArrayRef = ArrayRef<int64_t>;
}  // namespace c10

namespace at {
using namespace c10;
}

namespace torch {
using namespace at;
}

// The C library's macros have been expanded in it.
#define __assert_fail(text, file, line, function) \
  __assertfail(text, file, line, function, sizeof(char))
#define __builtin_huge_val() HUGE_VAL
#define __builtin_huge_valf() INFINITY
#define __builtin_inff() INFINITY
#define __builtin_nanf(payload) NAN
