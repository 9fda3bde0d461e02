// The gated delta rule, a chunk at a time. With the state S before a chunk, the decays L between
// its steps, and the inverse T and the weights of steps.cuh:
//
//   e = T (v + weights_key k S),    out = (q k^T o L o dt) e + weights_c q S,
//   S <- decay S + k^T (weights_b e).
//
// Without the mixing, its output is e, for the backward pass. In reverse it gives dv:
//
//   dv = T^T ((q k^T o L o dt)^T dout + weights_b k dS),
//   dS <- decay dS + q^T (weights_c dout) + k^T (weights_key dv).
#include "templates/chunks/feeder.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
class DeltaScanner {
 public:
  FUSEJIT_DEVICE explicit DeltaScanner(const ScanSegment<Spec>& its) : its_(its) {}

  FUSEJIT_DEVICE void run() {
    state_.read_first();
#pragma unroll 1
    for (int chunk = 0; chunk < its_.chunks; ++chunk) scan(chunk * chunk_turns<Spec>());
    state_.finish();
    if (Spec::mixes) state_.write_last();
  }

 private:
  FUSEJIT_CONSTANT int last = Spec::parts - 1;

  FUSEJIT_DEVICE void scan(int first_turn) {
    Sums by_b, by_c;  // What those tiles' rows read from the state.
#pragma unroll
    for (int part = 0; part <= last; ++part) {
      const int turn = first_turn + part;
      Fragments<T> before[Spec::part_panels];
      state_.begin_turn();
      state_.decay(turn, part, before);
      if (!Spec::reverse) read_part(by_b, part, before, shared_.b(turn));
      if (Spec::mixes) read_part(by_c, part, before, shared_.c(turn));
      end_products();
      if (part < last) wait_for_products<0>();
    }
    state_.store_output_before(first_turn);
    if constexpr (Spec::reverse) {
      solve_in_reverse(first_turn + last, by_c);
    } else {
      solve(first_turn + last, by_b, by_c);
    }
#pragma unroll
    for (int part = 0; part < last; ++part) {
      const int turn = first_turn + Spec::parts + part;
      state_.begin_turn();
      state_.add(part, along_b_, shared_.b(turn));
      if (Spec::reverse) state_.add(part, along_c_, shared_.c(turn));
      end_products();
      wait_for_products<0>(state_.panels);
    }
  }

  FUSEJIT_DEVICE void solve(int turn, Sums& errors, Sums& out) {
    const auto& weights = shared_.steps(turn).weights;
    const auto v = Fragments<T>::template of<true>(shared_.x(turn));
    wait_for_products<0>(errors);
    const auto first_errors = Fragments<T>::from(
        [&](int i) { return fmaf(errors[i], weights[of_key][column_of(i)], v[i]); });
    if constexpr (Spec::mixes) {
      wait_for_products<0>(out);
      for_elements([&](int i) { out[i] *= weights[of_c][column_of(i)]; });
    }
    start_product(errors, first_errors, shared_.inverse(turn));
    wait_for_products<0>(errors);

    along_b_ = weighted(errors, weights[of_b]);
    const auto rounded = errors.rounded<T>();
    state_.add(last, along_b_, shared_.b(turn));
    end_products();
    meet();
    if constexpr (Spec::mixes) {
      add_product(out, rounded, transposed(shared_.mixing()));
      end_products();
      wait_for_products<0>(out, state_.panels);
      out.rounded<T>().template put<true>(shared_.out());
    } else {
      rounded.template put<true>(shared_.out());
      wait_for_products<0>(state_.panels);
    }
  }

  FUSEJIT_DEVICE void solve_in_reverse(int turn, Sums& sums) {
    const auto& weights = shared_.steps(turn).weights;
    const auto dout = Fragments<T>::template of<true>(shared_.x(turn));
    along_b_ = weighted(dout, weights[of_c]);
    wait_for_products<0>(sums);
    for_elements([&](int i) { sums[i] *= weights[of_b][column_of(i)]; });
    state_.add(last, along_b_, shared_.b(turn));
    end_products();
    meet();
    add_product(sums, dout, transposed(shared_.mixing()));
    end_products();
    wait_for_products<0>(sums, state_.panels);

    start_product(sums, sums.rounded<T>(), transposed(shared_.inverse(turn)));
    wait_for_products<0>(sums);
    along_c_ = weighted(sums, weights[of_key]);
    const auto dv = sums.rounded<T>();
    state_.add(last, along_c_, shared_.c(turn));
    end_products();
    dv.template put<true>(shared_.out());
    wait_for_products<0>(state_.panels);
  }

  template <class Values>
  static FUSEJIT_DEVICE Fragments<T> weighted(const Values& values, const float* weights) {
    return Fragments<T>::from([&](int i) { return values[i] * weights[column_of(i)]; });
  }

  const ScanSegment<Spec>& its_;
  ScanShared<Spec>& shared_ = its_.shared;
  ScanState<Spec> state_{its_};
  Fragments<T> along_b_, along_c_;  // What the chunk adds to the state along those tiles' rows.
};

template <class Spec>
__global__ void __launch_bounds__(2 * warpgroup_size, 1)
    delta_scan(const __grid_constant__ ChunkScanArgs args) {
  wait_for_previous_kernel();
  const ScanSegment<Spec> its(args);
  if (uniform(!its.segment.exists())) return;
  uniform(threadIdx.x < warpgroup_size) ? Feeder<Spec>(its).run() : DeltaScanner<Spec>(its).run();
}

}  // namespace fusejit
