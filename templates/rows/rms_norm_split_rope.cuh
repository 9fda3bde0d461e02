// v = rms_norm(x) over the whole row. Then in each head, with p and q the two halves of v:
//
//     out = (p cos - q sin, q cos + p sin)
//
// The thread map is over the row's pairs. A thread owns both halves of each, so it needs no
// shuffle, and each entry of the tables is read once.
#include "templates/core/fp8.cuh"
#include "templates/rows/norm.cuh"

namespace fusejit {

template <class Part>
struct Halves {
  Part low, high;

  FUSEJIT_DEVICE float sum_of_squares() const {
    return low.sum_of_squares() + high.sum_of_squares();
  }
  FUSEJIT_DEVICE void keep_packed() {
    low.keep_packed();
    high.keep_packed();
  }
};

// A token's row of cos or sin. Its heads need not be adjacent.
template <class T>
struct Table : Row<const T> {
  int64 head_stride;
};

// Where the elements of each pair lie, for Slice.
template <class Spec>
struct PairPlaces {
  FUSEJIT_CONSTANT unsigned half = Spec::hidden / Spec::heads / 2;

  template <class T>
  static FUSEJIT_DEVICE auto in_half(Row<T> row, int which) {
    return
        [=](unsigned pair) { return (pair + (pair / half + which) * half) * stride_of<Spec>(row); };
  }

  template <class T>
  static FUSEJIT_DEVICE auto in_table(Table<T> table) {
    return [=](unsigned pair) {
      return pair / half * table.head_stride + pair % half * stride_of<Spec>(table);
    };
  }
};

template <class Spec, class T = typename Spec::dtype, class O = typename Spec::out_dtype,
          class F = typename Spec::table_dtype, class W = typename Spec::weight_dtype>
__global__ void __launch_bounds__(Spec::row_threads* Spec::block_rows, 1)
    rms_norm_split_rope(Row<O> out, Row<const T> x, Table<F> cos, Table<F> sin, Row<const W> weight,
                        const __grid_constant__ RowMap<4> map) {
  using Places = PairPlaces<Spec>;
  using Values = Slice<Spec, T>;
  using Angles = Slice<Spec, F>;
  struct Factors {
    Angles cos, sin;
    Halves<Weights<Spec>> weights;
  };

  const int64 row = this_row<Spec>();
  locate(map, row, out, x, cos, sin);
  wait_for_previous_kernel();
  if (Spec::block_rows > 1 && row >= map.rows) return;

  normalise_row<Spec>(
      [&](int slice) {
        return Halves<Values>{Values::load(x, slice, Places::in_half(x, 0)),
                              Values::load(x, slice, Places::in_half(x, 1))};
      },
      [&](int slice) {
        return Factors{Angles::load(cos, slice, Places::in_table(cos)),
                       Angles::load(sin, slice, Places::in_table(sin)),
                       {Weights<Spec>::load(weight, slice, Places::in_half(weight, 0)),
                        Weights<Spec>::load(weight, slice, Places::in_half(weight, 1))}};
      },
      [&](int slice, const Halves<Values>& values, const Factors& f, float scale) {
        const auto p = [&](int k, int i) { return values.low(k, i) * scale * f.weights.low(k, i); };
        const auto q = [&](int k, int i) {
          return values.high(k, i) * scale * f.weights.high(k, i);
        };
        Slice<Spec, O>::from([&](int k, int i) {
          return fmaf(p(k, i), f.cos(k, i), -q(k, i) * f.sin(k, i));
        }).store(out, slice, Places::in_half(out, 0));
        Slice<Spec, O>::from([&](int k, int i) {
          return fmaf(q(k, i), f.cos(k, i), p(k, i) * f.sin(k, i));
        }).store(out, slice, Places::in_half(out, 1));
      });
}

}  // namespace fusejit
