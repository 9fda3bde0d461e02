// What generated kernels are given. The host fills it in and kernels read it.
#pragma once

#include "templates/core/row_map.h"

namespace fusejit {

struct FusedTensor {
  void* data;
  long long stride;                    // Between columns.
  long long table_rows, table_stride;  // If an index picks the row.
  long long step;                      // The bytes from one of a thread's rows to its next.

  // For a sum over rows: where each block leaves its part, or null to write the tensor itself.
  float* partials;
};

// For a kernel that sums over rows. Each run of `length` rows has one sum. Its `blocks`
// (blockIdx.y) take `abreast` of them at a time. Without reductions, each piece of a row may be
// split in two `splits` times over, and a thread then has only `steps` packs.
struct FusedWalk {
  long long length, blocks, abreast;
  int splits, steps;
};

template <int Tensors, int Numbers>
struct FusedArguments {
  FusedTensor tensors[Tensors];
  FusedWalk walk;
  float numbers[Numbers / 2 * 2 + 2];
  RowMap<Tensors> map;
};

// One tensor that the partial sums are added up into.
struct FusedSum {
  enum class Type : long long { fp32, fp16, bf16 };

  void* data;
  const float* partials;
  long long stride, width;
  Type type;
  RowMap<2> rows;   // Of the tensor, and of its first partial sums.
  RowMap<1> terms;  // The other partial sums, from those.
};

struct FusedSums {
  FusedSum sums[4];
};

}  // namespace fusejit
