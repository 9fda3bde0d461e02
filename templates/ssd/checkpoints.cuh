// How the scans leave a state for the gradients' kernel, and how that multiplies by it.
//
// A's gradient is a sum over all steps that cancels, so its error is mostly the checkpoints'
// rounding. A bf16 scan therefore keeps them in fp16, which has three more bits. For bf16's range,
// they are multiples of a unit: a power of two for each warp's 16 channels.
#pragma once

#include "templates/chunks/chunks.h"
#include "templates/tiles/products.cuh"

namespace fusejit {

// The unit that puts a magnitude between 2^14 and 2^15. Infinity makes all its values infinite or
// NaN.
FUSEJIT_DEVICE float unit_for(unsigned magnitude_bits) {
  return __uint_as_float(max(magnitude_bits & 0x7f800000U, 15U << 23)) * 0x1p-14f;
}

FUSEJIT_DEVICE float inverse_of_unit(float unit) {
  return __uint_as_float((254U << 23) - __float_as_uint(unit));
}

template <class T>
struct Checkpoints {
  using Type = T;
  FUSEJIT_CONSTANT bool have_units = false;

  // A tile as their left factor.
  struct Factor {
    FUSEJIT_DEVICE Factor(const Tile<T>& tile, const CheckpointUnits& /*its*/) : values(tile) {}

    const Tile<T>& values;
    float units[2] = {1.0f, 1.0f};
  };
};

template <>
struct Checkpoints<bf16> {
  using Type = fp16;
  FUSEJIT_CONSTANT bool have_units = true;

  template <int count>
  static FUSEJIT_DEVICE void save(const Sums* panels, fp16* tiles, CheckpointUnits& units) {
    float most[2] = {};
#pragma unroll
    for (int p = 0; p < count; ++p)
      for_elements([&](int i) { most[i % 2] = fmaxf(most[i % 2], fabsf(panels[p][i])); });
    const float unit =
        unit_for(__reduce_max_sync(0xffffffffU, __float_as_uint(fmaxf(most[0], most[1]))));
    const float inverse = inverse_of_unit(unit);
#pragma unroll
    for (int p = 0; p < count; ++p) {
      Fragments<fp16>::from([&](int i) {
        return panels[p][i] * inverse;
      }).save(tiles + p * Tile<fp16>::elements);
    }
    if (threadIdx.x % warp_size == 0) units.by_warp[thread_in_warpgroup() / warp_size] = unit;
  }

  // It takes over the checkpoints' units, so that each row of the product has only one. Elements
  // keep all their bits down to 2^-31 of their row's largest.
  struct Factor {
    FUSEJIT_DEVICE Factor(const Tile<bf16>& tile, const CheckpointUnits& its) {
      const auto given = Fragments<bf16>::of(tile);
      const CheckpointUnits own = its;
      const float top =
          fmaxf(fmaxf(own.by_warp[0], own.by_warp[1]), fmaxf(own.by_warp[2], own.by_warp[3]));
      float most[2] = {}, inverses[2];
      for_elements([&](int i) { most[half_of(i)] = fmaxf(most[half_of(i)], fabsf(given[i])); });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int distance = 1; distance < 4; distance *= 2)
          most[half] = fmaxf(most[half], __shfl_xor_sync(0xffffffffU, most[half], distance));
        const float unit = unit_for(__float_as_uint(most[half]));
        inverses[half] = inverse_of_unit(unit);
        units[half] = unit * top;
      }
      values = Fragments<fp16>::from([&](int i) {
        const float share = own.by_warp[column_offset(i) / 16] * inverse_of_unit(top);
        return given[i] * (share * inverses[half_of(i)]);
      });
    }

    Fragments<fp16> values;
    float units[2];
  };
};

}  // namespace fusejit
