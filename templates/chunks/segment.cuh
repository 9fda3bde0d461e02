// What a block of a chunked scan works on: one slice of a head, along one segment of a sequence.
//
// It has two warpgroups. The scanner keeps the state in its registers, a channel to a row. So it
// works out the output's transpose, for which the state is the left factor and need not go through
// shared memory. The feeder does all that is independent of the state. A chunk takes a turn for
// each part of the state, so that any state fits in shared memory. The delta rule must read all
// parts before it adds to any, so it then takes another for each but the last.
#pragma once

#include "templates/chunks/decays.cuh"

namespace fusejit {

template <class Spec>
FUSEJIT_DEVICE constexpr int chunk_turns() {
  return Spec::solves ? 2 * Spec::parts - 1 : Spec::parts;
}

template <class Spec, class T = typename Spec::dtype>
struct alignas(1024) ScanShared {
  FUSEJIT_CONSTANT int stage_tiles =
      1 + (1 + Spec::mixes) * Spec::part_panels + (Spec::gate || Spec::solves);

  FUSEJIT_DEVICE Tile<T>& x(unsigned turn) { return tiles[turn % Spec::stages * stage_tiles]; }
  FUSEJIT_DEVICE Tile<T>* b(unsigned turn) { return &x(turn) + 1; }
  FUSEJIT_DEVICE Tile<T>* c(unsigned turn) { return b(turn) + Spec::part_panels; }
  FUSEJIT_DEVICE Tile<T>& z(unsigned turn) { return (&x(turn))[stage_tiles - 1]; }
  FUSEJIT_DEVICE SavedTile<T>& inverse(unsigned turn) {
    return reinterpret_cast<SavedTile<T>&>(z(turn));
  }
  FUSEJIT_DEVICE Tile<T>& out() { return tiles[Spec::stages * stage_tiles]; }
  FUSEJIT_DEVICE Tile<T>& mixing() { return (&out())[1]; }
  FUSEJIT_DEVICE StepsOf<Spec>& steps(unsigned turn) { return all_steps[turn % Spec::stages]; }

  Tile<T> tiles[Spec::stages * stage_tiles + Spec::outputs + Spec::mixes];
  StepsOf<Spec> all_steps[Spec::stages];
};

template <class Spec>
struct ScanSegment {
  FUSEJIT_DEVICE explicit ScanSegment(const ChunkScanArgs& args)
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
    const int done = turn / chunk_turns<Spec>();
    return reverse() ? chunks - 1 - done : done;
  }
  FUSEJIT_DEVICE int64 first_slot() const {
    return segment.sequence.first_slot(chunk_steps) + segment.index * (args.span / chunk_steps);
  }
  FUSEJIT_DEVICE Window<typename Spec::dtype> by_channel(const RowsView& view) const {
    return {view, segment.sequence.row, segment.begin, head, channel, channels};
  }

  const ChunkScanArgs& args;
  ScanShared<Spec>& shared;
  const Piece segment;
  const int slice, head, channel, channels, chunks;
};

// The scanner's state, and its output.
template <class Spec, class T = typename Spec::dtype>
class ScanState {
 public:
  FUSEJIT_DEVICE explicit ScanState(const ScanSegment<Spec>& its) : its_(its) {}

  FUSEJIT_DEVICE Sums& panel(int part, int p) { return panels[part * Spec::part_panels + p]; }

  // Waits for a turn's tiles.
  static FUSEJIT_DEVICE void begin_turn() {
    if (Spec::stages == 1) meet();
    meet();
  }

  // Decays a part over the chunk, and gives it as it was before. The backward pass keeps that.
  template <bool saves = Spec::checkpoints>
  FUSEJIT_DEVICE void decay(int turn, int part, Fragments<T> (&before)[Spec::part_panels]) {
    const float factor = its_.shared.steps(turn).decay;
    T* const saved = checkpoint<T>(turn, part);
#pragma unroll
    for (int p = 0; p < Spec::part_panels; ++p) {
      before[p] = panel(part, p).template rounded<T>();
      for_elements([&](int i) { panel(part, p)[i] *= factor; });
      if (saves) before[p].save(saved + p * Tile<T>::elements);
    }
  }

  // Of a turn's chunk and this slice, among all that have checkpoints.
  FUSEJIT_DEVICE int64 place_of(int turn) const {
    return (first_slot_ + its_.chunk_at(turn)) * its_.args.slices + its_.slice;
  }
  template <class Saved>
  FUSEJIT_DEVICE Saved* checkpoint(int turn, int part) const {
    return static_cast<Saved*>(its_.args.checkpoints) +
           (place_of(turn) * Spec::panels + part * Spec::part_panels) * Tile<Saved>::elements;
  }

  // Starts to add x^T tiles to a part.
  FUSEJIT_DEVICE void add(int part, const Fragments<T>& x, const Tile<T>* tiles) {
#pragma unroll
    for (int p = 0; p < Spec::part_panels; ++p) add_product(panel(part, p), x, tiles[p]);
  }

  // A chunk's output leaves during the next, since whole rows of it need all four warps.
  FUSEJIT_DEVICE void store_output_before(int turn) const {
    if (turn < chunk_turns<Spec>()) return;
    out_.store(&its_.shared.out(), its_.chunk_at(turn - chunk_turns<Spec>()) * chunk_steps,
               its_.segment.steps);
  }

  FUSEJIT_DEVICE void finish() const {
    release_next_kernel();
    if constexpr (Spec::outputs) {
      meet();
      store_output_before(its_.chunks * chunk_turns<Spec>());
    }
  }

  FUSEJIT_DEVICE void read_first() {
    with_state(its_.args.first_state, [](float& own, float stored) { own = stored; });
  }
  FUSEJIT_DEVICE void write_last() {
    with_state(its_.args.last_state, [](float own, float& stored) { stored = own; });
  }

  Sums panels[Spec::panels] = {};

 private:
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
        if (p * tile_size + column_of(i) < Spec::state_size) visit(panels[p][i], *own);
      }
    }
  }

  const ScanSegment<Spec>& its_;
  const int64 first_slot_ = its_.first_slot();
  const Window<T> out_ = its_.by_channel(its_.args.out);
};

// Starts sums += state tiles^T over a part, which the first part replaces.
template <class T, int count>
FUSEJIT_DEVICE void read_part(Sums& sums, int part, const Fragments<T> (&state)[count],
                              const Tile<T>* tiles) {
#pragma unroll
  for (int p = 0; p < count; ++p) add_product(sums, state[p], transposed(tiles[p]), part + p == 0);
}

}  // namespace fusejit
