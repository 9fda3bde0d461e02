// out = f(a) b, and its gradients: da = dy b f'(a) and db = dy f(a).
//
// rows.cuh maps the columns to threads. Nothing is summed, so each slice of a row has a block of
// its own, and a lone row still spreads over the GPU. A thread reads all of its elements before it
// writes any, so an output may be an input.
#include "templates/core/activations.cuh"
#include "templates/core/rows.cuh"

namespace fusejit {

template <class Spec>
struct Tile {
  FUSEJIT_DEVICE Tile()
      : row(int64{blockIdx.x / slices_per_row<Spec>} * Spec::block_rows + threadIdx.y),
        slice(blockIdx.x % slices_per_row<Spec>) {}

  int64 row;
  int slice;
};

template <class Spec, class T = typename Spec::dtype, class F = typename Spec::activation>
__global__ void __launch_bounds__(Spec::row_threads* Spec::block_rows)
    act_and_mul(Row<T> out, Row<const T> a, Row<const T> b, const __grid_constant__ RowMap<3> map) {
  using Values = Slice<Spec, T>;

  const auto [row, slice] = Tile<Spec>();
  locate(map, row, out, a, b);
  wait_for_previous_kernel();
  if (Spec::block_rows > 1 && row >= map.rows) return;

  const Values as = Values::load(a, slice), bs = Values::load(b, slice);
  release_next_kernel();
  Values::from([&](int p, int i) {
    return F::template value<T>(as(p, i)) * bs(p, i);
  }).store(out, slice);
}

template <class Spec, class T = typename Spec::dtype, class F = typename Spec::activation>
__global__ void __launch_bounds__(Spec::row_threads* Spec::block_rows)
    act_and_mul_backward(Row<T> da, Row<T> db, Row<const T> dy, Row<const T> a, Row<const T> b,
                         const __grid_constant__ RowMap<5> map) {
  using Values = Slice<Spec, T>;

  const auto [row, slice] = Tile<Spec>();
  locate(map, row, da, db, dy, a, b);
  wait_for_previous_kernel();
  if (Spec::block_rows > 1 && row >= map.rows) return;

  const Values dys = Values::load(dy, slice);
  const Values as = Values::load(a, slice), bs = Values::load(b, slice);
  release_next_kernel();
  Values::from([&](int p, int i) {
    return dys(p, i) * F::template slope<T>(as(p, i)) * bs(p, i);
  }).store(da, slice);
  Values::from([&](int p, int i) {
    return dys(p, i) * F::template value<T>(as(p, i));
  }).store(db, slice);
}

}  // namespace fusejit
