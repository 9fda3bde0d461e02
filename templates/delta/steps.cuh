// Prepares a chunk for the scans: its Steps, and the inverse that turns values into errors.
//
// A step adds k beta e^T to the state, where e is its value less what the state gives for its key.
// Within a chunk, e = (I + N)^-1 (v - what the first state gives), for N = k k^T o L o beta below
// the diagonal, with the decays L. The norms of q and k only scale rows and columns, so they join
// the weights, and the vectors are never rounded again.
//
// A block is one warpgroup, and takes one key head's chunk and two of its value heads. A
// thread finds one column of an inverse by substitution, in fp32.
#include "templates/chunks/decays.cuh"
#include "templates/delta/delta.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
struct alignas(1024) StepsShared {
  union {
    Tile<T> qk[2][Spec::part_panels];
    Tile<fp32> systems[2];  // N^T
  };
  StepsOf<Spec> steps[2];
  float squares[2][chunk_steps];
};

// A lane's two steps of one head. Nothing waits for them until they are used.
struct Gates {
  FUSEJIT_DEVICE Gates(const DeltaStepsArgs& args, const Piece& chunk, int head, bool exists)
      : g(read(args.g, chunk, head, exists)), beta(read(args.beta, chunk, head, exists)) {}

  static FUSEJIT_DEVICE Elements<2> read(const View& view, const Piece& chunk, int head,
                                         bool exists) {
    const int first = first_own_step();
    return {view, offset_in(view, chunk.sequence.row, chunk.begin + first, head), view.stride[1],
            exists ? chunk.steps_to_read() - first : 0};
  }

  Elements<2> g, beta;
};

// By one warp.
template <class Log>
FUSEJIT_DEVICE void find_steps(Steps<Log, true>& steps, const DeltaStepsArgs& args,
                               const Gates& gates, const float (&squares)[2][chunk_steps]) {
  const int first = first_own_step();
  Log log[2];
  float dt[2], factors[2][2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    factors[by_query][i] = args.scale * norm_factor(squares[by_query][first + i], args.l2_norm);
    factors[by_key][i] = -norm_factor(squares[by_key][first + i], args.l2_norm);
    log[i] = gates.g[i] * Log(1.4426950408889634);
    dt[i] = -factors[by_key][i] * gates.beta[i];
  }
  write_steps(steps, log, dt, factors[by_query], 0);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    steps.weights[of_key][first + i] =
        factors[by_key][i] * exp2f(static_cast<float>(steps.log[first + i]));
    steps.weights[of_readers + by_query][first + i] = factors[by_query][i];
    steps.weights[of_readers + by_key][first + i] = factors[by_key][i];
  }
}

// Adds a multiple of half a row of the system, from its element `from` on. The offset is by eights
// of rows and by halves, which leaves the swizzle to the compiler.
FUSEJIT_DEVICE void add_row(float (&sums)[warp_size], float multiple, const Tile<fp32>& system,
                            int offset, int row, int from) {
#pragma unroll
  for (int i = 0; i < warp_size; i += 4) {
    if (i + 4 <= from) continue;
    Pack<fp32, 4> factors;
    factors.load(system.at(row, i) + offset);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (i + k >= from) sums[i + k] = fmaf(factors[k], multiple, sums[i + k]);
    }
  }
}

// Writes one row of the inverse's transpose, a half at a time. The system has -N^T above its
// diagonal, and the quarter below that holds the first half while the second is begun.
template <class T>
FUSEJIT_DEVICE void invert(SavedTile<T>& inverse, Tile<fp32>& system, int own) {
  float half[warp_size];
#pragma unroll
  for (int i = 0; i < warp_size; ++i) half[i] = i == own % warp_size ? 1.0f : 0.0f;
#pragma unroll 1
  for (int first = own / warp_size * warp_size; first < chunk_steps; first += warp_size) {
#pragma unroll
    for (int m = 0; m < warp_size; ++m)
      add_row(half, half[m], system, first * tile_size + first, m, m + 1);
#pragma unroll
    for (int i = 0; i < warp_size; i += 8) {
      Pack<T, 8>::from([&](int k) { return half[i + k]; }).store(inverse.at(own, first + i));
      if (own >= warp_size) Pack<T, 8>().store(inverse.at(own, i));
    }
    if (first > 0) return;
    fp32* const kept = system.at(warp_size, 0) + own;
#pragma unroll
    for (int m = 0; m < warp_size; ++m) {
      store_one(kept + m * tile_size, half[m]);
      half[m] = 0.0f;
    }
#pragma unroll 1
    for (int offset = 0; offset < warp_size * tile_size; offset += 8 * tile_size) {
#pragma unroll
      for (int m = 0; m < 8; ++m)
        add_row(half, load_one(kept + offset + m * tile_size)[0], system, offset + warp_size, m, 0);
    }
  }
}

template <class Spec, class T = typename Spec::dtype>
__global__ void __launch_bounds__(warpgroup_size, 3)
    delta_steps(const __grid_constant__ DeltaStepsArgs args) {
  auto& shared = tile_memory<StepsShared<Spec>, Spec::shared_bytes>();
  const int group_heads = args.heads / args.key_heads, pairs = (group_heads + 1) / 2;
  const int slot = blockIdx.x / pairs / args.key_heads,
            key_head = blockIdx.x / pairs % args.key_heads;
  const int before = blockIdx.x % pairs * 2, count = min(group_heads - before, 2),
            head = key_head * group_heads + before;
  wait_for_previous_kernel();
  const Piece chunk(args.sequences, slot, chunk_steps);
  if (uniform(!chunk.exists())) return;

  const int warp = threadIdx.x / warp_size, own = threadIdx.x / chunk_steps;
  const Gates gates(args, chunk, head + warp, warp < count);
  Sums products[2];  // q q^T, for its diagonal, and k k^T.
#pragma unroll
  for (int part = 0; part < Spec::parts; ++part) {
    const int first = part * Spec::part_panels * tile_size;
    if (part > 0) meet();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Window<T, Spec::part_panels>(args.qk[side], chunk.sequence.row, chunk.begin, key_head, first,
                                   Spec::state_size - first)
          .fetch(shared.qk[side], 0, chunk.steps_to_read());
    }
    end_batch();
    wait_for_batches<0>();
    share_tiles();
#pragma unroll
    for (int k = 0; k < 2 * Spec::part_panels; ++k) {
      const Tile<T>& tile = shared.qk[k % 2][k / 2];
      add_product(products[k % 2], tile, transposed(tile), part + k / 2 == 0);
    }
    end_products();
    wait_for_products<0>(products);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) products[side].diagonal().store(shared.squares[side]);

  const int64 place = int64{slot} * args.heads + head;
  meet();
  if (warp < count) find_steps(shared.steps[warp], args, gates, shared.squares);
  meet();
#pragma unroll 1
  for (int k = 0; k < count; ++k) {
    const StepsOf<Spec>& steps = shared.steps[k];
    const Decays decays(steps, true, afresh(reach_of(0, true)));
    Fragments<fp32>::from([&](int i) {
      return products[by_key][i] * decays[i] * steps.dt[row_of(i)] *
             steps.weights[of_readers + by_key][column_of(i)];
    }).put(shared.systems[k]);
  }
  auto* const all_steps = reinterpret_cast<fp32*>(static_cast<StepsOf<Spec>*>(args.steps) + place);
  for (unsigned i = 4 * threadIdx.x; i < count * sizeof(StepsOf<Spec>) / 4;
       i += 4 * warpgroup_size) {
    Pack<fp32, 4> packet;
    packet.load(reinterpret_cast<const fp32*>(shared.steps) + i);
    packet.store(all_steps + i);
  }
  meet();
  // Half the columns take a quarter of the work. Blocks give those to different warps.
  const int column = (threadIdx.x ^ blockIdx.x % 2 * warp_size) % chunk_steps;
  if (own < count)
    invert(static_cast<SavedTile<T>*>(args.inverses)[place + own], shared.systems[own], column);
  release_next_kernel();
}

}  // namespace fusejit
