// Mamba-2's scan, a chunk at a time. With the state S before a chunk, the decays L between its
// steps, and the weights of Steps:
//
//   y = (C B^T o L o dt) x + weights_c C S^T + D x,    S <- decay S + (weights_b x)^T B.
//
// The state is linear in what enters a segment. So when there are few heads, a first launch sums up
// each segment from a state of zero, join_summaries carries those along, and all start at once.
#include "templates/chunks/feeder.cuh"
#include "templates/ssd/checkpoints.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
class Scanner {
 public:
  FUSEJIT_DEVICE explicit Scanner(const ScanSegment<Spec>& its) : its_(its) {}

  FUSEJIT_DEVICE void run() {
    const Elements<2> skip(args_.D, offset_in(args_.D, its_.head, its_.channel + own_row(0)),
                           8 * args_.D.stride[1], (its_.channels - own_row(0) + 7) / 8);
    if (its_.is_first()) {
      state_.read_first();
    } else if (!Spec::summarises) {
      with_summary(false, [](float& own, float stored) { own = stored; });
    }
    const float skip_weights[2] = {skip[0], skip[1]};
#pragma unroll 1
    for (int chunk = 0; chunk < its_.chunks; ++chunk) scan(chunk * Spec::parts, skip_weights);
    state_.finish();

    if (Spec::summarises) {
      with_summary(true, [](float own, float& stored) { stored = own; });
      if (thread_in_warpgroup() == 0) args_.decays[cut(true)] = whole_decay_;
    } else if (Spec::outputs && its_.is_last()) {
      state_.write_last();
    }
  }

 private:
  // What rounding takes from weights x goes in as a second term. Otherwise a step would be rounded
  // twice on its way through the state, against once within a chunk.
  FUSEJIT_CONSTANT int terms = sizeof(T) == 2 ? 2 : 1;
  FUSEJIT_CONSTANT bool saves_with_units = Spec::checkpoints && Checkpoints<T>::have_units;

  FUSEJIT_DEVICE void scan(int first_turn, const float (&skip_weights)[2]) {
    Fragments<T> weighted[terms];
    Sums y;
#pragma unroll
    for (int part = 0; part < Spec::parts; ++part) {
      const int turn = first_turn + part;
      if constexpr (saves_with_units) {
        Checkpoints<T>::template save<Spec::part_panels>(
            &state_.panel(part, 0), state_.template checkpoint<fp16>(turn, part),
            args_.units[state_.place_of(turn) * Spec::parts + part]);
      }
      state_.begin_turn();
      const StepsOf<Spec>& steps = shared_.steps(turn);
      Fragments<T> before[Spec::part_panels];
      state_.template decay<Spec::checkpoints && !saves_with_units>(turn, part, before);
      if constexpr (Spec::outputs) {
        read_part(y, part, before, shared_.c(turn));
        end_products();
      }
      if (part == 0) {
        const float* weights = steps.weights[its_.reverse() ? of_c : of_b];
        const auto x = Fragments<T>::template of<true>(shared_.x(turn));
#pragma unroll
        for (int k = 0; k < terms; ++k) {
          weighted[k] = Fragments<T>::from([&](int i) {
            return k == 0 ? x[i] * weights[column_of(i)]
                          : fmaf(x[i], weights[column_of(i)], -weighted[0][i]);
          });
        }
        whole_decay_ *= steps.decay;
      }
#pragma unroll
      for (const Fragments<T>& term : weighted) state_.add(part, term, shared_.b(turn));
      end_products();
      if (!Spec::outputs || part < Spec::parts - 1) wait_for_products<0>(state_.panels);
    }
    if constexpr (Spec::outputs) finish(first_turn + Spec::parts - 1, y, skip_weights);
  }

  FUSEJIT_DEVICE void finish(int turn, Sums& y, const float (&skip_weights)[2]) {
    const float* weights = shared_.steps(turn).weights[its_.reverse() ? of_b : of_c];
    state_.store_output_before(turn);
    wait_for_products<1>(y);
    const auto x = Fragments<T>::template of<true>(shared_.x(turn));
    for_elements(
        [&](int i) { y[i] = y[i] * weights[column_of(i)] + skip_weights[half_of(i)] * x[i]; });
    meet();
    add_product(y, x, transposed(shared_.mixing()));
    end_products();
    wait_for_products<0>(y, state_.panels);
    if constexpr (Spec::gate) {
      const auto z = Fragments<T>::template of<true>(shared_.z(turn));
      for_elements([&](int i) { y[i] *= silu::value<T>(z[i]); });
    }
    y.rounded<T>().template put<true>(shared_.out());
  }

  // Of the cut at which the scan leaves this segment, or enters it.
  FUSEJIT_DEVICE int64 cut(bool leaving) const {
    const int index = its_.segment.index - (leaving == its_.reverse() ? 1 : 0);
    return int64{its_.segment.sequence.first_cut(args_.span) + index} * args_.slices + its_.slice;
  }

  template <class Visit>
  FUSEJIT_DEVICE void with_summary(bool leaving, Visit visit) {
    float* own =
        args_.summaries + cut(leaving) * Spec::panels * Tile<T>::elements + thread_in_warpgroup();
#pragma unroll
    for (int p = 0; p < Spec::panels; ++p)
      for_elements([&](int i) {
        visit(state_.panels[p][i], own[(p * thread_elements + i) * warpgroup_size]);
      });
  }

  const ScanSegment<Spec>& its_;
  const ChunkScanArgs& args_ = its_.args;
  ScanShared<Spec>& shared_ = its_.shared;
  ScanState<Spec> state_{its_};
  float whole_decay_ = 1.0f;
};

template <class Spec>
__global__ void __launch_bounds__(2 * warpgroup_size, 1)
    ssd_scan(const __grid_constant__ ChunkScanArgs args) {
  wait_for_previous_kernel();
  const ScanSegment<Spec> its(args);
  if (uniform(!its.segment.exists() || (Spec::summarises && its.is_last()))) return;
  uniform(threadIdx.x < warpgroup_size) ? Feeder<Spec>(its).run() : Scanner<Spec>(its).run();
}

}  // namespace fusejit
