// Segments of a sequence, for the selective scan's backward pass.
//
// The state's gradient m is linear in what reaches a segment's end. So a summary of each segment
// lets them all start at once: the m that it passes on if nothing reaches it, and its total dt.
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

  // Of the segment `later` after this one. State Spec::state_size is the total dt.
  FUSEJIT_DEVICE float& summary(const ScanBackwardArgs& args, int later, int lane, int n) const {
    const int64 row = int64{this->sequence + later * args.batch} * (Spec::state_size + 1) + n;
    return args.summaries[row * args.channels + this->first + lane];
  }

  int index, first_chunk, end_chunk;
};

template <class Spec>
struct SummaryShared {
  // dy is in u's place.
  Tile<typename Spec::dtype, Spec::channels, Spec::steps, Spec::threads> in[3];
  Tile<typename Spec::bc_dtype, Spec::tile_states, Spec::steps, Spec::threads> raw_c[1];
  FloatTile<Spec::channels, Spec::steps> dt, e;
  FloatTile<Spec::tile_states, Spec::steps> c;
};

// A block takes Spec::tile_states states of a segment other than the first. A lane has one channel,
// and the warps share out its states.
template <class Spec>
__global__ void __launch_bounds__(Spec::threads, 4)
    summarise_segments(const __grid_constant__ ScanBackwardArgs args) {
  constexpr int warps = Spec::threads / warp_size, count = Spec::tile_states / warps;
  __shared__ SummaryShared<Spec> shared;
  const Segment<Spec> block(args, blockIdx.x + args.batch * args.groups * args.group_blocks);
  const int first_state = blockIdx.y * Spec::tile_states;
  const int lane = threadIdx.x % warp_size, first_row = threadIdx.x / warp_size * count;
  if (threadIdx.x == 0) {
    block.aim_by_channel(shared.in[of_delta], args.delta);
    block.aim_by_channel(shared.in[of_z], args.z);
    block.aim_by_channel(shared.in[of_u], args.dy);
    block.aim_by_state(shared.raw_c[0], args.C, Spec::constant_c);
  }
  wait_for_previous_kernel();

  const float bias = block.parameters(args.delta_bias, lane)[0];
  const auto a = block.template parameters<count>(args.A, lane, first_state + first_row);
  const auto c = Spec::constant_c
                     ? block.template parameters<count>(args.C, lane, first_state + first_row)
                     : a;
  float rate[count], m[count] = {}, total_dt = 0.0f;
#pragma unroll
  for (int s = 0; s < count; ++s) rate[s] = rate_of(a[s], args.a_is_log);

  for (int chunk = block.end_chunk; chunk >= block.first_chunk; --chunk) {
    const int step = chunk * Spec::steps;
    wait_for_copies();
    __syncthreads();
    if (chunk < block.end_chunk) {
      const Extent extent = block.by_channel(args, step);
      gated<Spec>(shared.in[of_u].read(), shared.in[of_z].read()).within(extent).put(shared.e);
      step_sizes<Spec>(shared.in[of_delta].read(), bias, extent).put(shared.dt);
      if (!Spec::constant_c)
        shared.raw_c[0].read().within(block.by_state(args, step, first_state)).put(shared.c);
    }
    __syncthreads();
    if (chunk > block.first_chunk) {
      fetch_all<warps>(shared.in, block.by_channel(args, step - Spec::steps));
      fetch_all<warps>(shared.raw_c, block.by_state(args, step - Spec::steps, first_state), 3);
    }
    if (chunk == block.end_chunk) continue;

    float chunk_dt = 0.0f;
#pragma unroll 4
    for (int first = Spec::steps - 4; first >= 0; first -= 4) {
      const Quad dt = shared.dt(lane, first), e = shared.e(lane, first);
      chunk_dt += (dt[0] + dt[1]) + (dt[2] + dt[3]);
#pragma unroll
      for (int s = 0; s < count; ++s) {
        const Quad cs = quad_of<Spec::constant_c>(shared.c, c[s], first_row + s, first);
#pragma unroll
        for (int i = 3; i >= 0; --i) m[s] = decay(dt[i], rate[s]) * fmaf(cs[i], e[i], m[s]);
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
      block.summary(args, 0, lane, n) = m[s];
  }
}

}  // namespace fusejit
