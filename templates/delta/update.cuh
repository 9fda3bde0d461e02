// The gated delta rule a step at a time, for decoding. It reads and writes the state once.
//
// A block takes 32 columns of one head's state, and a thread eight rows of four of them. The output
// follows from what q and k read in the old state, so a step has only one sum over the block.
#include "templates/core/activations.cuh"
#include "templates/delta/delta.cuh"

namespace fusejit {

FUSEJIT_CONSTANT int row_lanes = 8, own_rows = 8, own_columns = 4;

// Enough to keep the memory busy, with registers for their rows.
FUSEJIT_CONSTANT int resident_threads = 640;

// Sums over a head's rows.
struct alignas(16) Readings {
  FUSEJIT_CONSTANT int count = 2 * own_columns + 3;

  FUSEJIT_DEVICE float& of_state(int reader, int column) {
    return values[reader * own_columns + column];
  }
  FUSEJIT_DEVICE float& squares(int reader) { return values[2 * own_columns + reader]; }
  FUSEJIT_DEVICE float& score() { return values[count - 1]; }

  float values[count];
};

// In every thread. Steps take the two halves of its memory in turn, so that one meeting is enough.
template <int warps>
FUSEJIT_DEVICE Readings sum_over_rows(Readings own, int step) {
  __shared__ Readings all[2][warps][row_lanes];
#pragma unroll
  for (float& value : own.values) {
    value += __shfl_xor_sync(0xffffffffU, value, row_lanes);
    value += __shfl_xor_sync(0xffffffffU, value, 2 * row_lanes);
  }
  if (threadIdx.x % warp_size < row_lanes)
    all[step % 2][threadIdx.x / warp_size][threadIdx.x % row_lanes] = own;
  __syncthreads();
  Readings total = {};
#pragma unroll
  for (int k = 0; k < warps * Readings::count; ++k)
    total.values[k % Readings::count] +=
        all[step % 2][k / Readings::count][threadIdx.x % row_lanes].values[k % Readings::count];
  return total;
}

template <class T, int count>
FUSEJIT_DEVICE Pack<T, count> load_run(const RowsView& view, const T* first, int real) {
  Pack<T, count> run;
  if (!view.is_aligned) {
    run.load(first, view.stride[3], 0, real);
  } else if (real > 0) {
    run.load(first);
  }
  return run;
}

// One branch around all of a thread's rows.
template <class Body>
FUSEJIT_DEVICE void with_alignment(const RowsView& view, Body body) {
  view.is_aligned ? body(true) : body(false);
}

// A thread's place in its head's state. Later steps find it again, to spare registers.
template <class Spec>
struct Place {
  FUSEJIT_CONSTANT unsigned head_blocks =
      (Spec::value_size + row_lanes * own_columns - 1) / (row_lanes * own_columns);

  FUSEJIT_DEVICE explicit Place(const DeltaUpdateArgs& args)
      : batch(block / head_blocks / args.heads), head(block / head_blocks % args.heads) {}

  // The block's size tells the compiler when all rows exist.
  FUSEJIT_DEVICE int rows() const {
    return Spec::key_size % warp_size == 0 ? own_rows : Spec::key_size - row;
  }
  FUSEJIT_DEVICE int columns() const {
    return Spec::value_size % warp_size == 0 ? own_columns : Spec::value_size - column;
  }

  unsigned block = afresh(blockIdx.x), thread = afresh(threadIdx.x), batch, head;
  int row = thread / row_lanes * own_rows;
  int column = (block % head_blocks * row_lanes + thread % row_lanes) * own_columns;
};

// Its part of a step's inputs.
template <class Spec, class T = typename Spec::dtype>
struct Step {
  FUSEJIT_DEVICE Step(const DeltaUpdateArgs& args, const Place<Spec>& at, int step)
      : g(args.g, offset_in(args.g, at.batch, step, at.head)),
        beta(args.beta, offset_in(args.beta, at.batch, step, at.head)) {
    const unsigned key_head = at.head / args.group_heads;
    q = load_run<T, own_rows>(args.q, address<T>(args.q, at.batch, step, key_head, at.row),
                              at.rows());
    k = load_run<T, own_rows>(args.k, address<T>(args.k, at.batch, step, key_head, at.row),
                              at.rows());
    v = load_run<T, own_columns>(args.v, address<T>(args.v, at.batch, step, at.head, at.column),
                                 at.columns());
  }

  // Moves the state on, and gives the output.
  FUSEJIT_DEVICE Pack<T, own_columns> take(float (&state)[own_rows][own_columns],
                                           const DeltaUpdateArgs& args, int step) {
    Readings read = {};
#pragma unroll
    for (int r = 0; r < own_rows; ++r) {
#pragma unroll
      for (int c = 0; c < own_columns; ++c) {
        read.of_state(by_query, c) += q[r] * state[r][c];
        read.of_state(by_key, c) += k[r] * state[r][c];
      }
      read.squares(by_query) += q[r] * q[r];
      read.squares(by_key) += k[r] * k[r];
      read.score() += q[r] * k[r];
    }
    read = sum_over_rows<Spec::threads / warp_size>(read, step);
    k.keep_packed();

    const float decay = expf(g[0]), key_factor = norm_factor(read.squares(by_key), args.l2_norm);
    const float query_factor = args.scale * norm_factor(read.squares(by_query), args.l2_norm);
    return Pack<T, own_columns>::from([&](int c) {
      const float added =
          key_factor * beta[0] * (v[c] - decay * key_factor * read.of_state(by_key, c));
#pragma unroll
      for (int r = 0; r < own_rows; ++r) state[r][c] = fmaf(k[r], added, decay * state[r][c]);
      return query_factor * fmaf(read.score(), added, decay * read.of_state(by_query, c));
    });
  }

  Elements<1> g, beta;
  Pack<T, own_rows> q, k;
  Pack<T, own_columns> v;
};

template <class Spec, class T = typename Spec::dtype, class S = typename Spec::state_dtype>
__global__ void __launch_bounds__(Spec::threads, resident_threads / Spec::threads)
    delta_update(const __grid_constant__ DeltaUpdateArgs args) {
  const Place<Spec> at(args);
  T* out = address<T>(args.out, at.batch, 0, at.head, at.column);
  const auto give = [&](const Pack<T, own_columns>& values) {
    if (at.row == 0) values.store(out, args.out.stride[3], 0, at.columns());
    out += args.out.stride[1];
  };
  wait_for_previous_kernel();
  Step<Spec> next(args, at, 0);
  const int slot = slot_of(args.state_indices, at.batch, args.slots);
  if (slot < 0) {
#pragma unroll 1
    for (int step = 0; step < args.length; ++step) give({});
    return;
  }

  S* const first = address<S>(args.state, slot, at.head, at.row, at.column);
  Pack<S, own_columns> stored[own_rows];
  with_alignment(args.state, [&](bool is_aligned) {
#pragma unroll
    for (int r = 0; r < own_rows; ++r) {
      if (r >= at.rows() || at.columns() <= 0) continue;
      const S* const source = first + r * args.state.stride[2];
      is_aligned ? stored[r].load(source)
                 : stored[r].load(source, args.state.stride[3], 0, at.columns());
    }
  });
  float state[own_rows][own_columns];
#pragma unroll
  for (int k = 0; k < own_rows * own_columns; ++k)
    state[k / own_columns][k % own_columns] = stored[k / own_columns][k % own_columns];

#pragma unroll 1
  for (int step = 0;;) {
    give(next.take(state, args, step));
    if (++step == args.length) break;
    next = {args, Place<Spec>(args), step};
  }

  release_next_kernel();
  with_alignment(args.state, [&](bool is_aligned) {
#pragma unroll
    for (int r = 0; r < own_rows; ++r) {
      if (r >= at.rows() || at.columns() <= 0) continue;
      const auto run = Pack<S, own_columns>::from([&](int c) { return state[r][c]; });
      S* const target = first + r * args.state.stride[2];
      is_aligned ? run.store_to_global(target)
                 : run.store(target, args.state.stride[3], 0, at.columns());
    }
  });
}

}  // namespace fusejit
