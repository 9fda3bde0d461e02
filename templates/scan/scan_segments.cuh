// Segments of a sequence, for the selective scan and its backward pass.
//
// The state is linear in what reaches a segment's start, and its gradient in what reaches the end.
// So a summary of each segment lets them all start at once: what it passes on if nothing reaches
// it, and its total dt.
#pragma once

#include "templates/scan/scan.cuh"

namespace fusejit {

template <class Spec>
struct Segment : ScanBlock<Spec> {
  FUSEJIT_DEVICE Segment(const ScanBackwardArgs& args, unsigned block)
      : ScanBlock<Spec>(args, block),
        index(this->sequence / args.batch),
        first_chunk(index * args.segment_chunks),
        // An empty sequence still takes a turn, which hands the last state's gradient on.
        end_chunk(min(first_chunk + args.segment_chunks, max(args.chunks, 1))) {
    this->batch = this->sequence % args.batch;
  }

  int index, first_chunk, end_chunk;
};

template <class Spec>
struct SummaryShared {
  // In reverse, dy is in u's place, and C in B's.
  Tile<typename Spec::dtype, Spec::channels, Spec::steps, Spec::threads> in[3];
  Tile<typename Spec::bc_dtype, Spec::tile_states, Spec::steps, Spec::threads> raw_b[1];
  FloatTile<Spec::channels, Spec::steps> dt, e;
  FloatTile<Spec::tile_states, Spec::steps> b;
};

// A block takes Spec::tile_states states of a segment's chunks. A lane has one channel, and the
// warps share out its states.
template <class Spec, bool reverse, class Args>
FUSEJIT_DEVICE void summarise(const Args& args, const ScanBlock<Spec>& block, const View& pushes,
                              int first_chunk, int chunks) {
  constexpr int warps = Spec::threads / warp_size, count = Spec::tile_states / warps;
  constexpr bool is_constant = reverse ? Spec::constant_c : Spec::constant_b;
  __shared__ SummaryShared<Spec> shared;
  const View& vectors = reverse ? args.C : args.B;
  const int first_state = blockIdx.y * Spec::tile_states;
  const int lane = threadIdx.x % warp_size, first_row = threadIdx.x / warp_size * count;
  if (threadIdx.x == 0) {
    block.aim_by_channel(shared.in[of_delta], args.delta);
    block.aim_by_channel(shared.in[of_z], reverse ? args.z : View{});
    block.aim_by_channel(shared.in[of_u], pushes);
    block.aim_by_state(shared.raw_b[0], vectors, is_constant);
  }
  wait_for_previous_kernel();

  const float bias = block.parameters(args.delta_bias, lane)[0];
  const auto a = block.template parameters<count>(args.A, lane, first_state + first_row);
  const auto b =
      is_constant ? block.template parameters<count>(vectors, lane, first_state + first_row) : a;
  float rate[count], h[count] = {}, total_dt = 0.0f;
#pragma unroll
  for (int s = 0; s < count; ++s) rate[s] = rate_of(a[s], args.a_is_log);

  const auto step_at = [&](int turn) {
    return (first_chunk + (reverse ? chunks - 1 - turn : turn)) * Spec::steps;
  };
  for (int turn = -1; turn < chunks; ++turn) {
    wait_for_copies();
    __syncthreads();
    if (turn >= 0) {
      const Extent extent = block.by_channel(step_at(turn));
      const auto u = shared.in[of_u].read();
      const auto dt = step_sizes<Spec>(shared.in[of_delta].read(), bias, extent);
      (reverse ? gated<Spec>(u, shared.in[of_z].read())
               : u.from([&](int q, int i) { return dt[q][i] * u[q][i]; }))
          .within(extent)
          .put(shared.e);
      dt.put(shared.dt);
      if (!is_constant)
        shared.raw_b[0].read().within(block.by_state(step_at(turn), first_state)).put(shared.b);
    }
    __syncthreads();
    if (turn + 1 < chunks) {
      fetch_all<warps>(shared.in, block.by_channel(step_at(turn + 1)));
      fetch_all<warps>(shared.raw_b, block.by_state(step_at(turn + 1), first_state), 3);
    }
    if (turn < 0) continue;

    float chunk_dt = 0.0f;
#pragma unroll 4
    for (int done = 0; done < Spec::steps; done += 4) {
      const int first = reverse ? Spec::steps - 4 - done : done;
      const Quad dt = shared.dt(lane, first), e = shared.e(lane, first);
      chunk_dt += (dt[0] + dt[1]) + (dt[2] + dt[3]);
#pragma unroll
      for (int s = 0; s < count; ++s) {
        const Quad bs = quad_of<is_constant>(shared.b, b[s], first_row + s, first);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          h[s] = reverse ? decay(dt[3 - i], rate[s]) * fmaf(bs[3 - i], e[3 - i], h[s])
                         : advance(h[s], decay(dt[i], rate[s]), e[i], bs[i]);
        }
      }
    }
    total_dt += chunk_dt;
  }

  release_next_kernel();
  if (lane >= block.channels) return;
  if (first_state + first_row == 0) block.summary(args, 0, lane, Spec::state_size) = total_dt;
#pragma unroll
  for (int s = 0; s < count; ++s) {
    if (const int n = first_state + first_row + s; n < Spec::state_size)
      block.summary(args, 0, lane, n) = h[s];
  }
}

// Of each segment but the first.
template <class Spec>
__global__ void __launch_bounds__(Spec::threads, 4)
    summarise_gradients(const __grid_constant__ ScanBackwardArgs args) {
  const Segment<Spec> block(args, blockIdx.x + args.batch * args.groups * args.group_blocks);
  summarise<Spec, true>(args, block, args.dy, block.first_chunk,
                        block.end_chunk - block.first_chunk);
}

// Of each segment but the last.
template <class Spec>
__global__ void __launch_bounds__(Spec::threads, 4)
    summarise_states(const __grid_constant__ ScanForwardArgs args) {
  summarise<Spec, false>(args, ScanBlock<Spec>(args, blockIdx.x), args.u, 0,
                         args.span / Spec::steps);
}

// Replaces each of those with the state as its segment begins. A thread takes one state of a
// channel.
template <class Spec>
__global__ void __launch_bounds__(Spec::threads)
    join_states(const __grid_constant__ ScanForwardArgs args) {
  constexpr int at_once = 32, rows = Spec::state_size + 1;
  const int channel = blockIdx.x * Spec::threads + threadIdx.x, n = blockIdx.y % Spec::state_size;
  const int batch = blockIdx.y / Spec::state_size;
  wait_for_previous_kernel();
  release_next_kernel();
  if (channel >= args.channels) return;

  const float rate = rate_of(Elements<1>(args.A, offset_in(args.A, channel, n))[0], args.a_is_log);
  float h = Elements<1>(args.initial_state, offset_in(args.initial_state, batch, channel, n))[0];
  const int spacing = args.batch * rows * args.channels;
  float* const own = args.summaries + (batch * rows + n) * args.channels + channel;
  const float* const total_dt = own + (Spec::state_size - n) * args.channels;
  for (int first = 0; first < args.segments; first += at_once) {
    float added[at_once], dt[at_once];
#pragma unroll
    for (int k = 0; k < at_once; ++k) {
      const bool exists = first + k < args.segments - 1;
      added[k] = exists ? own[(first + k) * spacing] : 0.0f;
      dt[k] = exists ? total_dt[(first + k) * spacing] : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < at_once; ++k) {
      if (first + k < args.segments) own[(first + k) * spacing] = h;
      h = fmaf(decay(dt[k], rate), h, added[k]);
    }
  }
}

}  // namespace fusejit
