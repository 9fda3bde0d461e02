// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), over each row.
#include "templates/rows/norm.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype, class W = typename Spec::weight_dtype>
__global__ void __launch_bounds__(Spec::row_threads* Spec::block_rows, 1)
    rms_norm(Row<T> out, Row<const T> x, Row<const W> weight,
             const __grid_constant__ RowMap<2> map) {
  using Values = Slice<Spec, T>;

  const int64 row = this_row<Spec>();
  locate(map, row, out, x);
  wait_for_previous_kernel();
  if (Spec::block_rows > 1 && row >= map.rows) return;

  normalise_row<Spec>(
      [&](int slice) { return Values::load(x, slice); },
      [&](int slice) { return Weights<Spec>::load(weight, slice); },
      [&](int slice, const Values& values, const Weights<Spec>& weights, float scale) {
        Values::from([&](int p, int i) {
          return weighted<Spec>(values(p, i) * scale, weights(p, i));
        }).store(out, slice);
      });
}

}  // namespace fusejit
