// Strided tensors and divisors as kernel arguments. The host fills them in and kernels read them.
#pragma once

namespace fusejit {

struct View {
  enum class Type { fp32, fp16, bf16, other };

  void* data;  // Null if the tensor is absent or empty.
  long long stride[4];
  Type type;
};

// For n below 2^31, n / value is (n + the high word of n * multiplier) >> shift. A division takes
// twenty instructions, which is a tenth of all that some threads do.
struct Divisor {
  unsigned value, multiplier, shift;
};

}  // namespace fusejit
