// The forward pass that every norm shares: read a row, find 1 / sqrt(mean(x^2) + eps), write it.
//
// rows.cuh maps the row to its threads. They keep it in registers across the reduction, so memory
// sees one read and one write per element; only a row too wide for that has its further slices read
// twice. A thread writes just the elements that it read, so a norm can work in place.
#pragma once

#include "templates/core/prelude.cuh"
#include "templates/core/rows.cuh"

namespace fusejit {

// A slice of the weight, or of ones if there is none.
template <class Spec, class W = typename Spec::weight_dtype>
struct Weights {
  Slice<Spec, W> slice;

  template <class... Place>
  static FUSEJIT_DEVICE Weights load(Row<const W> row, int index, Place... place) {
    if constexpr (Spec::weight) return {Slice<Spec, W>::load(row, index, place...)};
    return {};
  }

  FUSEJIT_DEVICE float operator()(int p, int i) const {
    float factor = Spec::weight ? slice(p, i) : 1.0f;
    if constexpr (Spec::weight_offset != 0.0f) factor += Spec::weight_offset;
    return factor;
  }
};

template <class Spec>
FUSEJIT_DEVICE float weighted(float normalised, float weight) {
  if constexpr (Spec::round_before_weight) normalised = round_to<typename Spec::dtype>(normalised);
  return normalised * weight;
}

// 1 / sqrt(mean(x^2) + eps), from a row's sum of squares.
template <class Spec>
FUSEJIT_DEVICE float inverse_rms(float squares) {
  const float mean_square = fmaf(squares, 1.0f / Spec::hidden, Spec::eps);
  // The approximate root is off by up to 2 ulp, which only an fp32 output can show.
  return sizeof(typename Spec::dtype) == 4 ? __frsqrt_rn(mean_square) : rsqrtf(mean_square);
}

// load(slice) gives the values to normalise, and load_factors(slice) what is needed only to write
// them. write(slice, values, factors, scale) stores the result. keep(slice, values), if given,
// is called once for each slice, as soon as its inputs will not be read again.
template <class Spec, class Load, class LoadFactors, class Write, class... Keep>
FUSEJIT_DEVICE void normalise_row(Load load, LoadFactors load_factors, Write write, Keep... keep) {
  using Values = decltype(load(0));
  constexpr int slices = slices_per_row<Spec>;
  constexpr int held = slices_in_registers<Spec, Values>;

  Values values[held];
#pragma unroll
  for (int slice = 0; slice < held; ++slice) values[slice] = load(slice);
  auto next_factors = load_factors(0);  // They arrive during the reduction.

#pragma unroll
  for (int slice = 0; slice < held; ++slice) (keep(slice, values[slice]), ...);

  float squares = 0.0f;
#pragma unroll
  for (const Values& each : values) squares += each.sum_of_squares();
  for (int slice = held; slice < slices; ++slice) squares += load(slice).sum_of_squares();
  const float scale = inverse_rms<Spec>(row_sum<Spec>(squares));

  release_next_kernel();  // Any sooner, and a chain of small launches is slower.

#pragma unroll
  for (int slice = 0; slice < held; ++slice) {
    const auto factors = next_factors;
    if (slice + 1 < held) next_factors = load_factors(slice + 1);
    if constexpr (held > 1) values[slice].keep_packed();
    write(slice, values[slice], factors, scale);
  }
#pragma unroll 1
  for (int slice = held; slice < slices; ++slice) {
    const Values again = load(slice);
    (keep(slice, again), ...);
    write(slice, again, load_factors(slice), scale);
  }
}

}  // namespace fusejit
