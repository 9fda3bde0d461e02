// Where the rows of several tensors of one shape lie. The host fills it in and kernels read it.
#pragma once

namespace fusejit {

template <int Tensors>
struct RowMap {
  static constexpr int max_rank = 7;

  struct Axis {
    long long size;
    long long stride[Tensors];
  };

  long long rows;
  long long rank;       // At least 1, and just 1 unless the rows are unevenly spaced.
  Axis axes[max_rank];  // The leading dimensions, innermost first, merged where strides allow.
};

}  // namespace fusejit
