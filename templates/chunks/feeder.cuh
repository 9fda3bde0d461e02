// The warpgroup of a chunked scan that copies the tiles, some turns ahead, and makes the matrix
// that mixes a chunk's steps: C B^T o L o dt, with the decays L. It meets the scanner as each turn
// begins, and again once that matrix is there.
#pragma once

#include "templates/chunks/segment.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
class Feeder {
 public:
  FUSEJIT_DEVICE explicit Feeder(const ScanSegment<Spec>& its) : its_(its) {}

  FUSEJIT_DEVICE void run() {
#pragma unroll 1
    for (int turn = 0; turn < Spec::stages - 1; ++turn) fetch(turn);
#pragma unroll 1
    for (int chunk = 0; chunk < its_.chunks; ++chunk) feed(chunk * turns);
    if (Spec::outputs) meet();
  }

 private:
  FUSEJIT_CONSTANT int turns = chunk_turns<Spec>(), last_part = Spec::parts - 1;

  FUSEJIT_DEVICE void feed(int first_turn) {
    Sums scores;
#pragma unroll
    for (int phase = 0; phase < turns; ++phase) {
      const int turn = first_turn + phase;
      const bool has_scores = Spec::mixes && phase <= last_part;
      if (Spec::stages == 1) {
        meet();
        fetch(turn);
      }
      wait_for_batches<(Spec::stages > 2 ? Spec::stages - 2 : 0)>();
      share_tiles();
      if (has_scores) {
#pragma unroll
        for (int p = 0; p < Spec::part_panels; ++p)
          add_product(scores, shared_.c(turn)[p], transposed(shared_.b(turn)[p]), phase + p == 0);
        end_products();
      }
      if (Spec::stages > 1) fetch(turn + Spec::stages - 1);
      if (has_scores) wait_for_products<0>(scores);
      if (Spec::mixes && phase == last_part) mix(scores, shared_.steps(turn));
      if (Spec::outputs && phase == last_part) share_tiles();
    }
  }

  FUSEJIT_DEVICE void mix(const Sums& scores, const StepsOf<Spec>& steps) {
    const Decays decays(steps, Spec::reverse, reach_of(steps.resets, Spec::reverse));
    Fragments<T>::from([&](int i) {
      const float weight =
          scores[i] * decays[i] * steps.dt[Spec::reverse ? row_of(i) : column_of(i)];
      if constexpr (Spec::solves) {
        return weight * steps.weights[of_readers][Spec::reverse ? column_of(i) : row_of(i)];
      } else {
        return weight;
      }
    }).put(shared_.mixing());
  }

  FUSEJIT_DEVICE void fetch(unsigned turn) {
    if (turn < its_.chunks * turns) {
      const int chunk = its_.chunk_at(turn), first = chunk * chunk_steps, phase = turn % turns;
      const int state = phase % Spec::parts * Spec::part_panels * tile_size;
      const int64 place = first_place_ + int64{chunk} * its_.args.heads;
      if ((!Spec::solves && phase == 0) || (Spec::outputs && phase == last_part))
        x_.fetch(&shared_.x(turn), first, end_);
      fetch_steps(shared_.steps(turn), static_cast<const StepsOf<Spec>*>(its_.args.steps) + place);
      b_.moved(0, state).fetch(shared_.b(turn), first, end_);
      if (Spec::mixes && (phase <= last_part || Spec::reverse))
        c_.moved(0, state).fetch(shared_.c(turn), first, end_);
      if (Spec::gate && phase == last_part) z_.fetch(&shared_.z(turn), first, end_);
      if (Spec::solves && phase == last_part)
        shared_.inverse(turn).fetch(static_cast<const T*>(its_.args.inverses) +
                                    place * Tile<T>::elements);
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
  const int64 first_place_ = its_.first_slot() * its_.args.heads + its_.head;
  const Window<T> x_ = its_.by_channel(its_.args.x), z_ = its_.by_channel(its_.args.z);
  const Window<T, Spec::part_panels> b_ = by_state(its_.args.B), c_ = by_state(its_.args.C);
};

}  // namespace fusejit
