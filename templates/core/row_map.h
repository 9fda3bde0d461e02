// Where the rows of several tensors lie. The host fills it in and kernels read it.
#pragma once

namespace fusejit {

template <int Tensors>
struct RowMap {
  struct Axis {
    long long size;
    unsigned long long reciprocal;  // (2^64 - 1) / size, rounded down. Unset if the rank is 1.
    long long stride[Tensors];
  };

  long long rows;
  long long rank;  // At least 1, and just 1 unless the rows are unevenly spaced.
  Axis axes[7];    // The leading dimensions, innermost first, merged where strides allow.
};

}  // namespace fusejit
