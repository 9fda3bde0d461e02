// The gradients of B and C, and the terms of dt's, from the states at each chunk's start and their
// gradients at its end. With the decays L and the weights of Steps, summed over a group's heads:
//
//   dC = (dy x^T o L o dt) B + weights_c dy S,    dB = (dy x^T o L o dt)^T C + weights_b x dS.
//
// A block takes one chunk, a split of the heads and up to two panels, and keeps its sums in
// registers while the heads go by. The two formulas mirror each other, so each has a warpgroup that
// runs the same code, with a step to a row. No sum then crosses a warp.
#include "templates/chunks/decays.cuh"
#include "templates/ssd/checkpoints.cuh"
#include "templates/ssd/ssd_args.h"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
struct alignas(1024) GradientsShared {
  Tile<T> bc[2][Spec::part_panels];
  Tile<T> in[Spec::stages][2];
  SavedTile<typename Checkpoints<T>::Type> states[Spec::stages][2][Spec::part_panels];
  StepsOf<Spec> steps[Spec::stages];
  CheckpointUnits units[Spec::stages][2];
};

template <class Spec, class T = typename Spec::dtype>
class ChunkGradients {
 public:
  FUSEJIT_DEVICE explicit ChunkGradients(const SsdProductsArgs& args)
      : args_(args),
        shared_(tile_memory<GradientsShared<Spec>, Spec::shared_bytes>()),
        side_(uniform(threadIdx.x / warpgroup_size)),
        slot_(blockIdx.x / Spec::parts / args.splits),
        split_(args.first_split + blockIdx.x / Spec::parts % args.splits),
        chunk_(args.sequences, slot_, chunk_steps),
        first_head_(first_head_of(split_)),
        turns_(uniform((first_head_of(split_ + 1) - first_head_) * Spec::head_slices)) {}

  FUSEJIT_DEVICE void run() {
    if (uniform(!chunk_.exists())) return;
    by_state(args_.bc[side_], chunk_).fetch(&own_bc(0), 0, chunk_.steps_to_read());
    end_batch();
#pragma unroll 1
    for (int turn = 0; turn < Spec::stages - 1; ++turn) fetch(turn);
    if (split_ % args_.group_splits >= args_.partial_count) {
      with_partial(chunk_, [](float* own, const fp32* stored) {
        Pack<fp32, 2> pair;
        pair.load(stored);
        own[0] = pair[0], own[1] = pair[1];
      });
    }
    wait_for_batches<Spec::stages - 1>();
    share_tiles();
    reach_ = reach_of(steps_->resets, side_ == of_b);
    find_scores();

#pragma unroll 1
    for (int turn = 0; turn < turns_; ++turn) {
      if (Spec::stages == 1) {
        meet();
        fetch(turn);
      }
      wait_for_batches<(Spec::stages > 2 ? Spec::stages - 2 : 0)>();
      share_tiles();
      add_slice(turn);
    }
    release_next_kernel();

    const auto dscores = dscores_.rounded<T>();
#pragma unroll
    for (int p = 0; p < panels; ++p) add_product(sums_[p], dscores, shared_.bc[1 - side_][p]);
    end_products();
    wait_for_products<0>(sums_);
    // Found again, since the registers cannot hold it meanwhile.
    const Piece chunk(args_.sequences, slot_, chunk_steps);
    if (args_.partial_count == 1 && split_ % args_.group_splits == args_.group_splits - 1)
      return store_whole(chunk);
    with_partial(chunk, [](const float* own, fp32* stored) {
      Pack<fp32, 2>::from([&](int i) { return own[i]; }).store(stored);
    });
  }

 private:
  FUSEJIT_CONSTANT int panels = Spec::part_panels;
  using Log = LogOf<Spec>;
  using Saved = typename Checkpoints<T>::Type;

  static FUSEJIT_DEVICE int part() { return blockIdx.x % Spec::parts; }
  static FUSEJIT_DEVICE int first_state(int p) { return (part() * panels + p) * tile_size; }
  FUSEJIT_DEVICE Tile<T>& own_bc(int p) { return shared_.bc[side_][p]; }
  FUSEJIT_DEVICE int first_head_of(int split) const {
    return int64{split} * args_.heads / (args_.groups * args_.group_splits);
  }

  FUSEJIT_DEVICE int64 first_slice() const {
    return int64{slot_} * args_.slices + (first_head_ - args_.first_head) * Spec::head_slices;
  }

  // C B^T, or its transpose. Its diagonal is kept apart, since no decay lies on it.
  FUSEJIT_DEVICE void find_scores() {
#pragma unroll
    for (int p = 0; p < panels; ++p)
      add_product(scores_, own_bc(p), transposed(shared_.bc[1 - side_][p]), p == 0);
    end_products();
    wait_for_products<0>(scores_);
    diagonal_ = scores_.diagonal().total();
    scores_.clear_diagonal();
  }

  FUSEJIT_DEVICE void add_slice(int turn) {
    const int stage = turn % Spec::stages;
    const StepsOf<Spec>& steps = shared_.steps[stage];
    const Tile<T>& in = shared_.in[stage][side_];
    const int64 slice = (int64{slot_} * args_.heads + first_head_) * Spec::head_slices + turn;
    auto& terms = static_cast<StepTerms<Log>*>(args_.terms)[slice * Spec::parts + part()];
    const auto& [states, gradients] = shared_.states[stage];

    // The registers hold one product at a time.
    Sums products;
    start_product(products, states[side_ % panels], transposed(gradients[side_ % panels]));
    if (Spec::stages > 1) fetch(turn + Spec::stages - 1);
    wait_for_products<0>(products);
    const RowSums<> passing = products.diagonal();
    start_product(products, in, transposed(shared_.in[stage][1 - side_]));
    float trace = warp_sum<warp_size>(passing.halves[0] + passing.halves[1]);
    if constexpr (Checkpoints<T>::have_units) {
#pragma unroll
      for (const CheckpointUnits& units : shared_.units[stage])
        trace *= units.by_warp[thread_in_warpgroup() / warp_size];
    }
    if (threadIdx.x % warp_size == 0)
      terms.passing[threadIdx.x / warp_size] = side_ < panels ? trace : 0.0f;
    wait_for_products<0>(products);
    add_own_terms(stage, products.diagonal(), terms);

    // Both sides round a term alike, so that it cancels between them where it should.
    const Decays decays(steps, side_ == of_b, afresh(reach_));
    // dt is that of the earlier step: the column's on C's side, and the row's on B's.
    const float is_b = side_, is_c = 1.0f - is_b;
    const float row_dt[2] = {is_b * steps.dt[own_row(0)], is_b * steps.dt[own_row(1)]};
    RowSums<Log> within;
    within.add([&](int i) {
      const float term = products[i] * decays[i], column_dt = steps.dt[column_of(i)];
      dscores_[i] += term * fmaf(column_dt, is_c, row_dt[half_of(i)]);
      return Log{term * scores_[i]} * fmaf(column_dt, is_c, is_b);
    });
    const typename Checkpoints<T>::Factor factor(in, shared_.units[stage][side_]);
    start_product(products, factor.values, shared_.states[stage][side_][0]);
    within.store(terms.within[side_]);

    RowSums<> dots;
    const float weights[2] = {steps.weights[side_][own_row(0)] * factor.units[0],
                              steps.weights[side_][own_row(1)] * factor.units[1]};
#pragma unroll
    for (int p = 0; p < panels; ++p) {
      if (p > 0) start_product(products, factor.values, shared_.states[stage][side_][p]);
      const auto bc = Fragments<T>::of(own_bc(p));
      wait_for_products<0>(products);
      dots.add([&](int i) { return products[i] * bc[i]; });
      for_elements([&](int i) { sums_[p][i] += weights[half_of(i)] * products[i]; });
    }
    dots.store(terms.through[side_], threadIdx.x % 2 == 0 ? factor.units[0] : factor.units[1]);
  }

  // The terms that no other step has a part in, from each step's dy . x.
  FUSEJIT_DEVICE void add_own_terms(int stage, const RowSums<>& dots, StepTerms<Log>& terms) {
    if (side_ == of_b || !args_.has_channel_d)
      return dots.store(side_ == of_b ? terms.own : terms.skip, side_ == of_b ? diagonal_ : 1.0f);
    const auto dy = Fragments<T>::template of<true>(shared_.in[stage][of_c]),
               x = Fragments<T>::template of<true>(shared_.in[stage][of_b]);
    RowSums<> by_channel;
    by_channel.add([&](int i) { return dy[i] * x[i]; });
    by_channel.store(terms.skip);
  }

  FUSEJIT_DEVICE void fetch(unsigned turn) {
    if (turn < turns_) {
      const unsigned stage = turn % Spec::stages, head = turn / Spec::head_slices;
      in_.moved(head, turn % Spec::head_slices * tile_size)
          .fetch(&shared_.in[stage][side_], 0, chunk_.steps_to_read());
      fetch_steps(shared_.steps[stage], steps_ + head);
      const int64 place = first_part_ + turn * Spec::parts;
#pragma unroll
      for (int p = 0; p < panels; ++p)
        shared_.states[stage][side_][p].fetch(static_cast<const Saved*>(args_.checkpoints[side_]) +
                                              (place * panels + p) * Tile<T>::elements);
      if (Checkpoints<T>::have_units && thread_in_warpgroup() == 0)
        copy_to_shared(&shared_.units[stage][side_], args_.units[side_] + place);
    }
    end_batch();
  }

  FUSEJIT_DEVICE Window<T, panels> by_state(const RowsView& view, const Piece& chunk) const {
    return {view,           chunk.sequence.row,
            chunk.begin,    split_ / args_.group_splits,
            first_state(0), Spec::state_size - first_state(0)};
  }

  FUSEJIT_DEVICE void store_whole(const Piece& chunk) {
    meet();
#pragma unroll
    for (int p = 0; p < panels; ++p) sums_[p].template rounded<T>().put(own_bc(p));
    meet();
    if (args_.dbc[side_].data != nullptr)
      by_state(args_.dbc[side_], chunk).store(&own_bc(0), 0, chunk.steps);
  }

  // Visits pairs of sums, and their places in memory.
  template <class Visit>
  FUSEJIT_DEVICE void with_partial(const Piece& chunk, Visit visit) {
    constexpr int pitch = Spec::panels * tile_size;
    const int64 token = int64{chunk.sequence.row} * args_.sequences.length + chunk.begin;
    float* first = args_.partials[side_] +
                   split_ % args_.group_splits % args_.partial_count * args_.partial_spacing +
                   (token * args_.groups + split_ / args_.group_splits) * pitch + first_state(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(half) >= chunk.steps) continue;
      auto* own = reinterpret_cast<fp32*>(first) + int64{own_row(half)} * args_.groups * pitch +
                  column_of(0);
#pragma unroll
      for (int k = 0; k < 8 * panels; ++k)
        visit(sums_[k / 8].values + k % 8 * 4 + 2 * half, own + 8 * k);
    }
  }

  const SsdProductsArgs& args_;
  GradientsShared<Spec>& shared_;
  const int side_, slot_, split_;
  const Piece chunk_;
  const int first_head_, turns_;
  const Window<T> in_{args_.in[side_], chunk_.sequence.row, chunk_.begin, first_head_, 0,
                      Spec::head_size};
  const StepsOf<Spec>* steps_ =
      static_cast<const StepsOf<Spec>*>(args_.steps) + int64{slot_} * args_.heads + first_head_;
  const int64 first_part_ = first_slice() * Spec::parts + part();
  Sums scores_, dscores_ = {}, sums_[panels] = {};
  float diagonal_;
  unsigned reach_;
};

template <class Spec>
__global__ void __launch_bounds__(2 * warpgroup_size, 1)
    ssd_gradients(const __grid_constant__ SsdProductsArgs args) {
  wait_for_previous_kernel();
  ChunkGradients<Spec>(args).run();
}

}  // namespace fusejit
