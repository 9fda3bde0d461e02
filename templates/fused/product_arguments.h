// What a generated kernel with products is given. The host fills it in and kernels read it.
#pragma once

#include "templates/fused/arguments.h"

namespace fusejit {

struct FusedProducts {
  enum class Prologue : int {
    none,   // The factor is in global memory.
    held,   // Each block makes all of it, in its shared memory.
    alone,  // A block makes one row of it for a later launch, and nothing else.
  };

  // Outputs of one width. They are made from one product, or from the same columns of two.
  struct Segment {
    const void* weights[2];  // The second may be null.
    long long strides[2];    // Between elements.
    int columns, tile_columns;
    int first_tile, end_tile;
  };

  Segment segments[8];
  int tiles, rows;
  Prologue prologue;
};

template <int Tensors, int Numbers, int PrologueTensors>
struct ProductArguments {
  FusedProducts products;
  FusedArguments<Tensors, Numbers> epilogue;
  FusedArguments<PrologueTensors, Numbers> prologue;
};

template <int Tensors, int Numbers>
struct ProductArguments<Tensors, Numbers, 0> {
  FusedProducts products;
  FusedArguments<Tensors, Numbers> epilogue;
};

}  // namespace fusejit
