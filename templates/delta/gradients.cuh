// The gradients of q and k, and the terms of g's and beta's, from the states at each chunk's start
// and their gradients at its end.
//
// Given the errors e, the rule is Mamba-2's scan of e along the keys, with two readers: the
// queries, whose result has the gradient dout, and the keys, which see only earlier steps and whose
// result has the gradient -dv. A block takes one key head's chunk and one part, with a warpgroup
// for each reader and a step to a row. It keeps its sums in registers while the slices of the value
// heads go by.
#include "templates/chunks/decays.cuh"
#include "templates/delta/delta.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
struct alignas(1024) DeltaShared {
  // fp32's products can read the checkpoints where they lie, and have no room for them here.
  FUSEJIT_CONSTANT int saved_tiles = sizeof(T) == 2 ? Spec::part_panels : 0;

  FUSEJIT_DEVICE Tile<T>* in(unsigned turn) { return stages[turn % Spec::stages]; }
  FUSEJIT_DEVICE SavedTile<T>* saved(unsigned turn, int which) {
    return reinterpret_cast<SavedTile<T>*>(in(turn) + 3 + which * saved_tiles);
  }

  Tile<T> qk[2][Spec::part_panels];
  Tile<T> stages[Spec::stages][3 + 2 * saved_tiles];
  StepsOf<Spec> steps[Spec::stages];
};

template <class Spec, class T = typename Spec::dtype>
class DeltaGradients {
 public:
  FUSEJIT_DEVICE explicit DeltaGradients(const DeltaGradientsArgs& args) : args_(args) {}

  FUSEJIT_DEVICE void run() {
    if (uniform(!chunk_.exists())) return;
    by_state(args_.qk[side_], chunk_).fetch(shared_.qk[side_], 0, chunk_.steps_to_read());
    end_batch();
#pragma unroll 1
    for (int turn = 0; turn < Spec::stages - 1; ++turn) fetch(turn);
    wait_for_batches<Spec::stages - 1>();
    share_tiles();
#pragma unroll
    for (int p = 0; p < panels; ++p)
      add_product(scores_, shared_.qk[side_][p], transposed(shared_.qk[by_key][p]), p == 0);
    end_products();
    wait_for_products<0>(scores_);
    diagonal_ = scores_.diagonal().total();
    scores_.clear_diagonal();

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
    add_scores_gradient();
    if (Spec::parts == 1 && args_.l2_norm) take_out_norm();
    meet();
#pragma unroll
    for (int p = 0; p < panels; ++p) sums_[p].template rounded<T>().put(shared_.qk[side_][p]);
    meet();
    // Found again, since the registers cannot hold it meanwhile.
    const Piece chunk(args_.sequences, slot(), chunk_steps);
    by_state(args_.dqk[side_], chunk).store(shared_.qk[side_], 0, chunk.steps);
  }

 private:
  FUSEJIT_CONSTANT int panels = Spec::part_panels;
  using Log = LogOf<Spec>;

  static FUSEJIT_DEVICE int part() { return blockIdx.x % Spec::parts; }
  FUSEJIT_DEVICE int slot() const { return afresh(blockIdx.x) / Spec::parts / args_.key_heads; }
  FUSEJIT_DEVICE int key_head() const { return afresh(blockIdx.x) / Spec::parts % args_.key_heads; }
  FUSEJIT_DEVICE int group_heads() const { return args_.heads / args_.key_heads; }

  FUSEJIT_DEVICE void add_slice(int turn) {
    const StepsOf<Spec>& steps = shared_.steps[turn % Spec::stages];
    const Tile<T>&in = shared_.in(turn)[side_], &errors = shared_.in(turn)[2];
    auto& terms = static_cast<DeltaTerms<Log>*>(
        args_.terms)[(place_ * Spec::head_slices + turn) * Spec::parts + part()];

    Sums products;
    start_product(products, in, transposed(errors));
    if (Spec::stages > 1) fetch(turn + Spec::stages - 1);
    wait_for_products<0>(products);
    if (side_ == by_query) products.diagonal().store(terms.own, diagonal_);
    const Decays decays(steps, false, afresh(reach_of(0, false)));
    const float* const factors = steps.weights[of_readers + side_];
    RowSums<Log> reading;
    for_elements([&](int i) {
      const float term = products[i] * decays[i] * factors[row_of(i)], dt = steps.dt[column_of(i)];
      products[i] = term * scores_[i];
      dscores_[i] += term * dt;
      reading.halves[half_of(i)] += Log{products[i]} * dt;
    });
    reading.store(terms.reading[side_]);
    ColumnSums<Log> read;
    for_elements([&](int i) { read.add(i, products[i]); });
    read.store(terms.read[side_][thread_in_warpgroup() / warp_size]);

    add_through(in, saved(turn, 0), steps.weights[side_ == by_query ? of_c : of_key],
                terms.through[side_]);
    if (side_ == by_key)
      return add_through(errors, saved(turn, 1), steps.weights[of_b], terms.through[2]);
#pragma unroll
    for (int p = 0; p < panels; ++p)
      add_product(products, saved(turn, 0)[p], transposed(saved(turn, 1)[p]), p == 0);
    end_products();
    wait_for_products<0>(products);
    const float trace = products.trace();
    if (threadIdx.x % warp_size == 0) terms.passing[threadIdx.x / warp_size] = trace;
  }

  // Adds weights in state, and gives each row's dot product of that with its own vector,
  // unweighted.
  FUSEJIT_DEVICE void add_through(const Tile<T>& in, const SavedTile<T>* state,
                                  const float* weights, float* dots) {
    RowSums<> sums;
#pragma unroll
    for (int p = 0; p < panels; ++p) {
      Sums products;
      start_product(products, in, state[p]);
      const auto own = Fragments<T>::of(shared_.qk[side_][p]);
      wait_for_products<0>(products);
      sums.add([&](int i) { return products[i] * own[i]; });
      for_elements([&](int i) { sums_[p][i] += weights[row_of(i)] * products[i]; });
    }
    sums.store(dots);
  }

  // Each score has a reader for its row, and a key for its column.
  FUSEJIT_DEVICE void add_scores_gradient() {
    if (side_ == by_key) dscores_.clear_diagonal();
    const auto dscores = dscores_.rounded<T>();
    meet();
    dscores.put(shared_.in(0)[side_]);
    meet();
    add_to_sums(dscores, by_key);
    if (side_ == by_query) return;
#pragma unroll 1
    for (int reader = 0; reader < 2; ++reader)
      add_to_sums(Fragments<T>::template of<true>(shared_.in(0)[reader]), reader);
  }

  FUSEJIT_DEVICE void add_to_sums(const Fragments<T>& factors, int vectors) {
#pragma unroll
    for (int p = 0; p < panels; ++p) add_product(sums_[p], factors, shared_.qk[vectors][p]);
    end_products();
    wait_for_products<0>(sums_);
  }

  // So far each vector's norm has counted as a constant.
  FUSEJIT_DEVICE void take_out_norm() {
    Fragments<T> own[panels];
    RowSums<> dots, squares;
#pragma unroll
    for (int p = 0; p < panels; ++p) {
      own[p] = Fragments<T>::of(shared_.qk[side_][p]);
      dots.add([&](int i) { return sums_[p][i] * own[p][i]; });
      squares.add([&](int i) { return own[p][i] * own[p][i]; });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = norm_factor(warp_sum<4>(squares.halves[half]));
      dots.halves[half] = warp_sum<4>(dots.halves[half]) * factor * factor;
    }
#pragma unroll
    for (int p = 0; p < panels; ++p)
      for_elements([&](int i) { sums_[p][i] -= dots.halves[half_of(i)] * own[p][i]; });
  }

  FUSEJIT_DEVICE const T* checkpoint(int turn, int which) const {
    return static_cast<const T*>(args_.checkpoints[which]) +
           ((place_ * Spec::head_slices + turn) * Spec::panels + part() * panels) *
               Tile<T>::elements;
  }
  FUSEJIT_DEVICE const SavedTile<T>* saved(int turn, int which) const {
    return sizeof(T) == 2 ? shared_.saved(turn, which)
                          : reinterpret_cast<const SavedTile<T>*>(checkpoint(turn, which));
  }

  FUSEJIT_DEVICE void fetch(unsigned turn) {
    if (turn < turns_) {
      const int head = turn / Spec::head_slices, channel = turn % Spec::head_slices * tile_size;
      // The queries' warpgroup has less to do, so it copies the errors too.
#pragma unroll 1
      for (int which = side_; which < 3; which += 2) {
        Window<T>(args_.in[which], chunk_.sequence.row, chunk_.begin, first_head_ + head, channel,
                  Spec::head_size - channel)
            .fetch(shared_.in(turn) + which, 0, chunk_.steps_to_read());
      }
      fetch_steps(shared_.steps[turn % Spec::stages],
                  static_cast<const StepsOf<Spec>*>(args_.steps) + place_ + head);
#pragma unroll
      for (int p = 0; p < shared_.saved_tiles; ++p)
        shared_.saved(turn, side_)[p].fetch(checkpoint(turn, side_) + p * Tile<T>::elements);
    }
    end_batch();
  }

  FUSEJIT_DEVICE Window<T, panels> by_state(const RowsView& view, const Piece& chunk) const {
    const int first = part() * panels * tile_size;
    return {view, chunk.sequence.row, chunk.begin, key_head(), first, Spec::state_size - first};
  }

  const DeltaGradientsArgs& args_;
  DeltaShared<Spec>& shared_ = tile_memory<DeltaShared<Spec>, Spec::shared_bytes>();
  const int side_ = uniform(threadIdx.x / warpgroup_size);
  const int first_head_ = uniform(key_head() * group_heads()),
            turns_ = uniform(group_heads() * Spec::head_slices);
  const int64 place_ = int64{uniform(slot())} * args_.heads + first_head_;
  const Piece chunk_{args_.sequences, slot(), chunk_steps};
  Sums scores_, dscores_ = {}, sums_[panels] = {};
  float diagonal_;
};

template <class Spec>
__global__ void __launch_bounds__(2 * warpgroup_size, 1)
    delta_gradients(const __grid_constant__ DeltaGradientsArgs args) {
  wait_for_previous_kernel();
  DeltaGradients<Spec>(args).run();
}

}  // namespace fusejit
