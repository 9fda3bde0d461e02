// s = x + alpha residual; residual_out = s; out = rms_norm(s), over each row.
#include "templates/rows/norm.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype, class R = typename Spec::residual_dtype,
          class W = typename Spec::weight_dtype>
__global__ void __launch_bounds__(Spec::row_threads* Spec::block_rows, 1)
    fused_add_rms_norm(Row<T> out, Row<R> residual_out, Row<const T> x, Row<const R> residual,
                       Row<const W> weight, const __grid_constant__ RowMap<4> map) {
  using Sums = Slice<Spec, fp32>;

  const int64 row = this_row<Spec>();
  locate(map, row, out, residual_out, x, residual);
  wait_for_previous_kernel();
  if (Spec::block_rows > 1 && row >= map.rows) return;

  normalise_row<Spec>(
      [&](int slice) {
        const auto xs = Slice<Spec, T>::load(x, slice);
        const auto residuals = Slice<Spec, R>::load(residual, slice);
        return Sums::from([&](int p, int i) {
          const float sum = fmaf(Spec::alpha, residuals(p, i), xs(p, i));
          return Spec::round_sum ? round_to<R>(sum) : sum;
        });
      },
      [&](int slice) { return Weights<Spec>::load(weight, slice); },
      [&](int slice, const Sums& sums, const Weights<Spec>& weights, float scale) {
        Slice<Spec, T>::from([&](int p, int i) {
          return weighted<Spec>(sums(p, i) * scale, weights(p, i));
        }).store(out, slice);
      },
      [&](int slice, const Sums& sums) { Slice<Spec, R>::from(sums).store(residual_out, slice); });
}

}  // namespace fusejit
