// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), over each row.
//
// rows.cuh deals a row to its threads. Each keeps its first slice of x in registers across the
// reduction, so memory sees one read and one write per element; only rows too wide for that read
// their further slices twice. A thread writes just the elements that it read, so out may be x.
#include "prelude.cuh"
#include "rows.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype, class W = typename Spec::weight_dtype>
__global__ void __launch_bounds__(Spec::row_threads* Spec::block_rows)
    rms_norm(Row<T> out, Row<const T> x, Row<const W> weight,
             const __grid_constant__ RowMap<2> map) {
  using Values = Slice<Spec, T>;
  using Weights = Slice<Spec, W>;

  const int64 row = this_row<Spec>();
  const auto offsets = locate(map, row);
  out.data += offsets.of[0];
  x.data += offsets.of[1];

  wait_for_previous_kernel();
  if (Spec::block_rows > 1 && row >= map.rows) return;

  const auto load_weights = [&](int slice) {
    return Spec::weight ? Weights::load(weight, slice) : Weights{};
  };
  const Values first = Values::load(x, 0);
  // Where there are registers to spare, the weights arrive during the reduction.
  constexpr bool early = slices_per_row<Spec> == 1;
  const Weights early_weights = early ? load_weights(0) : Weights{};

  float squares[] = {first.sum_of_squares()};
  for (int slice = 1; slice < slices_per_row<Spec>; ++slice) {
    squares[0] += Values::load(x, slice).sum_of_squares();
  }
  row_sums<Spec>(squares);
  const float scale = inverse_rms<Spec>(squares[0]);

  release_next_kernel();  // Any sooner, and a chain of small launches is slower.

  const auto write = [&](int slice, const Values& values, const Weights& weights) {
    Values::store(out, slice, [&](int p, int i) {
      float normalised = values.packs[p][i] * scale;
      if constexpr (Spec::round_before_weight) normalised = round_to<T>(normalised);
      float factor = Spec::weight ? weights.packs[p][i] : 1.0f;
      if constexpr (Spec::weight_offset != 0.0f) factor += Spec::weight_offset;
      return normalised * factor;
    });
  };
  write(0, first, early ? early_weights : load_weights(0));
#pragma unroll 1
  for (int slice = 1; slice < slices_per_row<Spec>; ++slice) {
    write(slice, Values::load(x, slice), load_weights(slice));
  }
}

}  // namespace fusejit
