// Mamba-2's scan, a chunk at a time. With the state S before a chunk, the decays L between its
// steps, and the weights of Steps:
//
//   y = (C B^T o L o dt) x + weights_c C S^T + D x,    S <- decay S + (weights_b x)^T B.
//
// A block walks one slice of a head along one segment of a sequence, with two warpgroups. The
// scanner keeps S in its registers, a channel to a row. So it works out y^T, for which S is the
// left factor and need not go through shared memory. The feeder does all that is independent of S:
// it copies the tiles, some turns ahead, and makes the matrix that mixes the steps. A chunk takes a
// turn for each part of the state, so that any state fits in shared memory.
//
// The state is linear in what enters a segment. So when there are few heads, a first launch sums up
// each segment from a state of zero, join_summaries carries those along, and all start at once.
#include "templates/ssd/decays.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
struct ScanShared {
  FUSEJIT_CONSTANT int stage_tiles = 1 + (Spec::outputs ? 2 : 1) * Spec::part_panels + Spec::gate;

  // A chunk's first and last turns have x, and its last has z.
  FUSEJIT_DEVICE Tile<T>& x(unsigned turn) { return tiles[turn % Spec::stages * stage_tiles]; }
  FUSEJIT_DEVICE Tile<T>* b(unsigned turn) { return &x(turn) + 1; }
  FUSEJIT_DEVICE Tile<T>* c(unsigned turn) { return b(turn) + Spec::part_panels; }
  FUSEJIT_DEVICE Tile<T>& z(unsigned turn) { return c(turn)[Spec::part_panels]; }
  FUSEJIT_DEVICE Tile<T>& mixing() { return tiles[Spec::stages * stage_tiles]; }
  FUSEJIT_DEVICE Tile<T>& out() { return (&mixing())[1]; }
  FUSEJIT_DEVICE StepsOf<Spec>& steps(unsigned turn) { return all_steps[turn % Spec::stages]; }

  Tile<T> tiles[Spec::stages * stage_tiles + 2 * Spec::outputs];
  StepsOf<Spec> all_steps[Spec::stages];
};

// What a block works on.
template <class Spec>
struct ScanSegment {
  FUSEJIT_DEVICE explicit ScanSegment(const SsdScanArgs& args)
      : args(args),
        shared(tile_memory<ScanShared<Spec>, Spec::shared_bytes>()),
        segment(args.sequences, blockIdx.x / args.slices, args.span),
        slice(blockIdx.x % args.slices),
        head(args.first_head + slice / Spec::head_slices),
        channel(slice % Spec::head_slices * tile_size),
        channels(Spec::head_size % tile_size == 0 ? tile_size : Spec::head_size - channel),
        chunks(uniform(max(segment.steps - 1, 0) / chunk_steps + 1)) {}

  FUSEJIT_DEVICE bool reverse() const { return Spec::summarises ? args.reverse : Spec::reverse; }
  FUSEJIT_DEVICE bool is_first() const {
    return segment.index == (reverse() ? segment.count - 1 : 0);
  }
  FUSEJIT_DEVICE bool is_last() const {
    return segment.index == (reverse() ? 0 : segment.count - 1);
  }

  FUSEJIT_DEVICE int chunk_at(unsigned turn) const {
    return reverse() ? chunks - 1 - turn / Spec::parts : turn / Spec::parts;
  }
  FUSEJIT_DEVICE int64 first_slot() const {
    return segment.sequence.first_slot(chunk_steps) + segment.index * (args.span / chunk_steps);
  }
  FUSEJIT_DEVICE Window<typename Spec::dtype> by_channel(const RowsView& view) const {
    return {view, segment.sequence.row, segment.begin, head, channel, channels};
  }

  const SsdScanArgs& args;
  ScanShared<Spec>& shared;
  const Piece segment;
  const int slice, head, channel, channels, chunks;
};

template <class Spec, class T = typename Spec::dtype>
class Feeder {
 public:
  FUSEJIT_DEVICE explicit Feeder(const ScanSegment<Spec>& its) : its_(its) {}

  FUSEJIT_DEVICE void run() {
#pragma unroll 1
    for (int turn = 0; turn < Spec::stages - 1; ++turn) fetch(turn);
#pragma unroll 1
    for (int chunk = 0; chunk < its_.chunks; ++chunk) feed(chunk * Spec::parts);
    if (Spec::outputs) meet();
  }

 private:
  FUSEJIT_DEVICE void feed(int first_turn) {
    Sums scores;
#pragma unroll
    for (int part = 0; part < Spec::parts; ++part) {
      const int turn = first_turn + part;
      if (Spec::stages == 1) {
        meet();
        fetch(turn);
      }
      wait_for_batches<(Spec::stages > 2 ? Spec::stages - 2 : 0)>();
      share_tiles();
      if constexpr (Spec::outputs) {
#pragma unroll
        for (int p = 0; p < Spec::part_panels; ++p)
          add_product(scores, shared_.c(turn)[p], transposed(shared_.b(turn)[p]), part + p == 0);
        end_products();
      }
      if (Spec::stages > 1) fetch(turn + Spec::stages - 1);
      if constexpr (Spec::outputs) wait_for_products<0>(scores);
    }
    if constexpr (Spec::outputs) {
      const StepsOf<Spec>& steps = shared_.steps(first_turn + Spec::parts - 1);
      const Decays decays(steps, its_.reverse(), reach_of(steps.resets, its_.reverse()));
      Fragments<T>::from([&](int i) {
        return scores[i] * decays[i] * steps.dt[Spec::reverse ? row_of(i) : column_of(i)];
      }).put(shared_.mixing());
      share_tiles();
    }
  }

  FUSEJIT_DEVICE void fetch(unsigned turn) {
    if (turn < its_.chunks * Spec::parts) {
      const int chunk = its_.chunk_at(turn), first = chunk * chunk_steps, part = turn % Spec::parts;
      const int state = part * Spec::part_panels * tile_size;
      if (part == 0 || (Spec::outputs && part == Spec::parts - 1))
        x_.fetch(&shared_.x(turn), first, end_);
      fetch_steps(shared_.steps(turn), steps_ + int64{chunk} * its_.args.heads);
      b_.moved(0, state).fetch(shared_.b(turn), first, end_);
      if constexpr (Spec::outputs) c_.moved(0, state).fetch(shared_.c(turn), first, end_);
      if (Spec::gate && part == Spec::parts - 1) z_.fetch(&shared_.z(turn), first, end_);
    }
    end_batch();
  }

  FUSEJIT_DEVICE Window<T, Spec::part_panels> by_state(const RowsView& view) const {
    return {view, its_.segment.sequence.row, its_.segment.begin, its_.head / its_.args.group_heads,
            0,    Spec::state_size};
  }

  const ScanSegment<Spec>& its_;
  ScanShared<Spec>& shared_ = its_.shared;
  const int end_ = its_.segment.steps_to_read();
  const StepsOf<Spec>* steps_ = static_cast<const StepsOf<Spec>*>(its_.args.steps) +
                                its_.first_slot() * its_.args.heads + its_.head;
  const Window<T> x_ = its_.by_channel(its_.args.x), z_ = its_.by_channel(its_.args.z);
  const Window<T, Spec::part_panels> b_ = by_state(its_.args.B), c_ = by_state(its_.args.C);
};

template <class Spec, class T = typename Spec::dtype>
class Scanner {
 public:
  FUSEJIT_DEVICE explicit Scanner(const ScanSegment<Spec>& its) : its_(its) {}

  FUSEJIT_DEVICE void run() {
    const Elements<2> skip(args_.D, offset_in(args_.D, its_.head, its_.channel + own_row(0)),
                           8 * args_.D.stride[1], (its_.channels - own_row(0) + 7) / 8);
    const auto read = [](float& own, float stored) { own = stored; };
    if (its_.is_first()) {
      with_state(args_.first_state, read);
    } else if (!Spec::summarises) {
      with_summary(false, read);
    }
    const float skip_weights[2] = {skip[0], skip[1]};
#pragma unroll 1
    for (int chunk = 0; chunk < its_.chunks; ++chunk) scan(chunk * Spec::parts, skip_weights);
    release_next_kernel();
    if constexpr (Spec::outputs) {
      meet();
      store_output(its_.chunks * Spec::parts - 1);
    }

    const auto write = [](float own, float& stored) { stored = own; };
    if (Spec::summarises) {
      with_summary(true, write);
      if (thread_in_warpgroup() == 0) args_.decays[cut(true)] = whole_decay_;
    } else if (Spec::outputs && its_.is_last()) {
      with_state(args_.last_state, write);
    }
  }

 private:
  // What rounding takes from weights x goes in as a second term. Otherwise a step would be rounded
  // twice on its way through the state, against once within a chunk.
  FUSEJIT_CONSTANT int terms = sizeof(T) == 2 ? 2 : 1;

  FUSEJIT_DEVICE void scan(int first_turn, const float (&skip_weights)[2]) {
    Fragments<T> weighted[terms];
    Sums y;
#pragma unroll
    for (int part = 0; part < Spec::parts; ++part) {
      const int turn = first_turn + part;
      if (Spec::stages == 1) meet();
      meet();
      const StepsOf<Spec>& steps = shared_.steps(turn);
      Fragments<T> before[Spec::part_panels];
#pragma unroll
      for (int p = 0; p < Spec::part_panels; ++p)
        before[p] = decay(turn, part * Spec::part_panels + p, steps.decay);
      if constexpr (Spec::outputs) {
#pragma unroll
        for (int p = 0; p < Spec::part_panels; ++p)
          add_product(y, before[p], transposed(shared_.c(turn)[p]), part + p == 0);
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
      for (int k = 0; k < terms * Spec::part_panels; ++k) {
        const int p = k % Spec::part_panels;
        add_product(state_[part * Spec::part_panels + p], weighted[k / Spec::part_panels],
                    shared_.b(turn)[p]);
      }
      end_products();
      if (!Spec::outputs || part < Spec::parts - 1) wait_for_products<0>(state_);
    }
    if constexpr (Spec::outputs) finish(first_turn + Spec::parts - 1, y, skip_weights);
  }

  // Gives a panel as it was before, rounded. The backward pass keeps that.
  FUSEJIT_DEVICE Fragments<T> decay(int turn, int panel, float factor) {
    const auto before = state_[panel].template rounded<T>();
    for_elements([&](int i) { state_[panel][i] *= factor; });
    if (Spec::checkpoints) {
      const int64 place = (first_slot_ + its_.chunk_at(turn)) * args_.slices + its_.slice;
      before.save(static_cast<T*>(args_.checkpoints) +
                  (place * Spec::panels + panel) * Tile<T>::elements);
    }
    return before;
  }

  FUSEJIT_DEVICE void finish(int turn, Sums& y, const float (&skip_weights)[2]) {
    const float* weights = shared_.steps(turn).weights[its_.reverse() ? of_b : of_c];
    if (turn >= Spec::parts) store_output(turn - Spec::parts);
    wait_for_products<1>(y);
    const auto x = Fragments<T>::template of<true>(shared_.x(turn));
    for_elements(
        [&](int i) { y[i] = y[i] * weights[column_of(i)] + skip_weights[half_of(i)] * x[i]; });
    meet();
    add_product(y, x, transposed(shared_.mixing()));
    end_products();
    wait_for_products<0>(y, state_);
    if constexpr (Spec::gate) {
      const auto z = Fragments<T>::template of<true>(shared_.z(turn));
      for_elements([&](int i) { y[i] *= silu::value<T>(z[i]); });
    }
    y.rounded<T>().template put<true>(shared_.out());
  }

  // A chunk's output leaves during the next, since whole rows of it need all four warps.
  FUSEJIT_DEVICE void store_output(int turn) {
    out_.store(&shared_.out(), its_.chunk_at(turn) * chunk_steps, its_.segment.steps);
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
      for_elements(
          [&](int i) { visit(state_[p][i], own[(p * thread_elements + i) * warpgroup_size]); });
  }

  template <class Visit>
  FUSEJIT_DEVICE void with_state(const View& view, Visit visit) {
    const Sequence& sequence = its_.segment.sequence;
    if (view.data == nullptr || sequence.is_padding()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(half) >= its_.channels) continue;
      float* own = address<float>(view, sequence.state(), its_.head, its_.channel + own_row(half),
                                  column_of(0));
#pragma unroll
      for (int k = 0; k < 16 * Spec::panels; own += (k++ % 2 == 0 ? 1 : 7) * view.stride[3]) {
        const int p = k / 16, i = k % 16 / 2 * 4 + 2 * half + k % 2;
        if (p * tile_size + column_of(i) < Spec::state_size) visit(state_[p][i], *own);
      }
    }
  }

  const ScanSegment<Spec>& its_;
  const SsdScanArgs& args_ = its_.args;
  ScanShared<Spec>& shared_ = its_.shared;
  const int64 first_slot_ = its_.first_slot();
  const Window<T> out_ = its_.by_channel(args_.out);
  Sums state_[Spec::panels] = {};
  float whole_decay_ = 1.0f;
};

template <class Spec>
__global__ void __launch_bounds__(2 * warpgroup_size, 1)
    ssd_scan(const __grid_constant__ SsdScanArgs args) {
  wait_for_previous_kernel();
  const ScanSegment<Spec> its(args);
  if (uniform(!its.segment.exists() || (Spec::summarises && its.is_last()))) return;
  uniform(threadIdx.x < warpgroup_size) ? Feeder<Spec>(its).run() : Scanner<Spec>(its).run();
}

}  // namespace fusejit
