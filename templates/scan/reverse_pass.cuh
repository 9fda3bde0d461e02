// The inner loop of the selective scan's backward pass.
//
// A warp has eight channels, and four of its lanes share each channel's states. A thread first runs
// forward from the chunk's checkpoint, to find the state at the start of each stretch of eight
// steps. Then it takes the stretches from the last: forward, keeping every h and decay in
// registers, and back. Sums over states and over channels go across the warp's lanes.
#pragma once

#include "templates/scan/scan_segments.cuh"

namespace fusejit {

FUSEJIT_CONSTANT int stretch = 8;
FUSEJIT_CONSTANT int channel_parts = 4;

template <class Spec>
struct ChunkTiles {
  FloatTile<Spec::channels, Spec::steps> dt, dt_u, e;
  FloatTile<Spec::tile_states, Spec::steps> b, c;

  // Sums over states: C . h, m . B, and d dt by way of the decay, in base 2.
  FloatTile<Spec::channels, Spec::steps> y, m_b, ddecay;

  // Each warp's sums over its channels, for dB and dC. A warp writes 32 floats at a time, which lie
  // together: [state / channel_parts][stretch][state % channel_parts][step].
  Quad channel_sums[Spec::threads / warp_size][2][Spec::tile_states * Spec::steps / 4];
};

template <int n>
struct Floats {
  FUSEJIT_DEVICE float& operator[](int i) { return value[i]; }
  FUSEJIT_DEVICE float operator[](int i) const { return value[i]; }

  // Sums with the lane that differs in `bit`. The lower lane keeps the first half of the sums.
  template <int bit>
  FUSEJIT_DEVICE Floats<n / 2> fold() const {
    const bool is_upper = threadIdx.x & bit;
    Floats<n / 2> half;
#pragma unroll
    for (int i = 0; i < n / 2; ++i) {
      const float low = value[i], high = value[i + n / 2];
      half[i] = (is_upper ? high : low) + __shfl_xor_sync(0xffffffffU, is_upper ? low : high, bit);
    }
    return half;
  }

  alignas(n >= 2 ? 8 : 4) float value[n];
};

using Stretch = Floats<stretch>;

template <bool is_constant = false, class Tile>
FUSEJIT_DEVICE Stretch stretch_of(Tile& tile, int row, int step, float constant = 0.0f) {
  const Quad a = quad_of<is_constant>(tile, constant, row, step);
  const Quad b = quad_of<is_constant>(tile, constant, row, step + 4);
  return {a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
}

template <class Spec>
class ReversePass {
 public:
  FUSEJIT_DEVICE ReversePass(const ScanBackwardArgs& args, const Segment<Spec>& block)
      : args_(args), block_(block) {}

  // Takes up the states from `first_state` on. If they are not all the states, their sums so far
  // have waited in the workspace.
  FUSEJIT_DEVICE void resume(int chunk, int first_state) {
    const bool is_first = chunk + 1 == block_.end_chunk;
    const int n = first_state + part(), real = block_.real_states(lane(), n, channel_parts);
    load(h_, block_.checkpoint(args_, chunk, lane(), n), chunk < args_.chunks ? real : 0);
    if (has_all_states && !is_first) return;

    const auto parameters = [&](const View& view) {
      return block_.template parameters<count>(view, lane(), n, channel_parts);
    };
    const auto a = parameters(args_.A);
    const auto b = Spec::constant_b ? parameters(args_.B) : a;
    const auto c = Spec::constant_c ? parameters(args_.C) : a;
    const int waiting = has_all_states || is_first ? 0 : real;
    load(m_, args_.carries + place(n), waiting);
    load(da_, args_.dA + place(n), waiting);
    if (Spec::constant_b) load(db_, args_.dB + place(n), waiting);
    if (Spec::constant_c) load(dc_, args_.dC + place(n), waiting);
#pragma unroll
    for (int s = 0; s < count; ++s) {
      rate_[s] = rate_of(a[s], args_.a_is_log);
      b_[s] = b[s];
      c_[s] = c[s];
    }
    if (is_first) take_in_later_segments(n, real);
  }

  FUSEJIT_DEVICE void run(ChunkTiles<Spec>& floats, int chunk, int first_state) {
    const int real_steps = min(Spec::steps, args_.length - chunk * Spec::steps);
    int step = 0;
#pragma unroll 1
    for (;; step += stretch) {
      // The state at a stretch's start waits where that stretch's sums will go.
#pragma unroll
      for (int s = 0; s < count; ++s) channel_sum(floats, 0, s, step) = h_[s];
      if (step + stretch >= real_steps) break;
      run_forward(floats, step);
    }
#pragma unroll 1
    for (; step >= 0; step -= stretch) run_back(floats, step, first_state == 0);
    if (!has_all_states || chunk == block_.first_chunk) suspend(chunk, first_state);
  }

  // Adds up the warps' parts of dB and dC. The block must have synchronised since run().
  FUSEJIT_DEVICE void write_channel_sums(ChunkTiles<Spec>& floats, int step,
                                         int first_state) const {
    const int quad = threadIdx.x;
    const int n = first_state + quad / (2 * channel_parts * stretches) * channel_parts +
                  quad / 2 % channel_parts;
    const int first = step + quad / (2 * channel_parts) % stretches * stretch + quad % 2 * 4;
    if (quad >= Spec::tile_states * Spec::steps / 4 || n >= Spec::state_size ||
        first >= args_.length)
      return;
    const int64 row = (int64{block_.batch} * args_.groups + block_.group) * Spec::state_size + n;
    const int64 offset =
        block_.split * args_.split_spacing + row * args_.chunks * Spec::steps + first;
#pragma unroll
    for (int which = Spec::constant_b; which < 2 - Spec::constant_c; ++which) {
      Quad total = {};
#pragma unroll
      for (const auto& warp : floats.channel_sums) {
        const Quad part = warp[which][quad];
#pragma unroll
        for (int i = 0; i < 4; ++i) total[i] += part[i];
      }
      float* target = (which == 0 ? args_.dB : args_.dC) + offset;
      if (args_.split_spacing != 0) {
        *reinterpret_cast<Quad*>(target) = total;
      } else {
        add_atomically(target, total);
      }
    }
  }

 private:
  FUSEJIT_CONSTANT int count = Spec::tile_states / channel_parts;
  FUSEJIT_CONSTANT int stretches = Spec::steps / stretch;
  FUSEJIT_CONSTANT bool has_all_states = Spec::state_size <= Spec::tile_states;

  // A lane's bits are, from the lowest: channel, part, channel, channel, part. Shared memory serves
  // a load in half the time if the lanes that differ in bit 0, or those that differ in bit 1, share
  // an address.
  static FUSEJIT_DEVICE int warp_lane() { return (threadIdx.x & 1) | (threadIdx.x >> 1 & 6); }
  static FUSEJIT_DEVICE int lane() { return threadIdx.x / warp_size * 8 + warp_lane(); }
  static FUSEJIT_DEVICE int part() { return (threadIdx.x >> 1 & 1) | (threadIdx.x >> 3 & 2); }
  static FUSEJIT_DEVICE int row(int s) { return s * channel_parts + part(); }

  static FUSEJIT_DEVICE float& channel_sum(ChunkTiles<Spec>& floats, int which, int s, int step) {
    auto* sums = reinterpret_cast<float*>(floats.channel_sums[threadIdx.x / warp_size][which]);
    return sums[(s * Spec::steps + step) * channel_parts + part() * stretch + warp_lane()];
  }

  FUSEJIT_DEVICE int64 place(int n) const {
    return (int64{block_.sequence} * Spec::state_size + n) * args_.channels + block_.first + lane();
  }

  // The first `real` of a thread's states, in an array that is [..., state, channels].
  FUSEJIT_DEVICE void load(float (&values)[count], const float* source, int real) const {
#pragma unroll
    for (int s = 0; s < count; ++s, source += int64{channel_parts} * args_.channels)
      values[s] = s < real ? *source : 0.0f;
  }

  FUSEJIT_DEVICE void store(const float (&values)[count], float* target, int real) const {
#pragma unroll
    for (int s = 0; s < count; ++s, target += int64{channel_parts} * args_.channels) {
      if (s < real) *target = values[s];
    }
  }

  FUSEJIT_DEVICE void take_in_later_segments(int n, int real) {
    const auto last =
        block_.template states<count>(args_.dlast_state, block_.batch, lane(), n, channel_parts);
#pragma unroll
    for (int s = 0; s < count; ++s) m_[s] = last[s];
#pragma unroll 1
    for (int later = args_.segments - 1 - block_.index; later > 0 && real > 0; --later) {
      const float dt = block_.summary(args_, later, lane(), Spec::state_size);
      float own[count];
      load(own, &block_.summary(args_, later, lane(), n), real);
#pragma unroll
      for (int s = 0; s < count; ++s) m_[s] = fmaf(decay(dt, rate_[s]), m_[s], own[s]);
    }
  }

  FUSEJIT_DEVICE void suspend(int chunk, int first_state) {
    const int n = first_state + part(), real = block_.real_states(lane(), n, channel_parts);
    // The gradient of log(-A) is A times that of A.
    if (args_.a_is_log && chunk == block_.first_chunk) {
#pragma unroll
      for (int s = 0; s < count; ++s) da_[s] *= rate_[s] * (1.0f / log2_e);
    }
    store(m_, args_.carries + place(n), real);
    store(da_, args_.dA + place(n), real);
    if (Spec::constant_b) store(db_, args_.dB + place(n), real);
    if (Spec::constant_c) store(dc_, args_.dC + place(n), real);
  }

  FUSEJIT_DEVICE void run_forward(ChunkTiles<Spec>& floats, int step) {
    const Stretch dt = stretch_of(floats.dt, lane(), step),
                  dt_u = stretch_of(floats.dt_u, lane(), step);
#pragma unroll
    for (int s = 0; s < count; ++s) {
      const Stretch b = stretch_of<Spec::constant_b>(floats.b, row(s), step, b_[s]);
#pragma unroll
      for (int i = 0; i < stretch; ++i)
        h_[s] = advance(h_[s], decay(dt[i], rate_[s]), dt_u[i], b[i]);
    }
  }

  FUSEJIT_DEVICE void run_back(ChunkTiles<Spec>& floats, int step, bool has_first_states) {
    const Stretch dt = stretch_of(floats.dt, lane(), step),
                  dt_u = stretch_of(floats.dt_u, lane(), step);
    const Stretch e = stretch_of(floats.e, lane(), step);
    Stretch y = {}, m_b = {}, ddecay = {};
#pragma unroll
    for (int s = 0; s < count; ++s) {
      const Stretch b = stretch_of<Spec::constant_b>(floats.b, row(s), step, b_[s]);
      const Stretch c = stretch_of<Spec::constant_c>(floats.c, row(s), step, c_[s]);
      Stretch a, db, dc;
      float h[stretch + 1] = {channel_sum(floats, 0, s, step)}, da = 0.0f;
#pragma unroll
      for (int i = 0; i < stretch; ++i) {
        a[i] = decay(dt[i], rate_[s]);
        h[i + 1] = advance(h[i], a[i], dt_u[i], b[i]);
        y[i] = fmaf(c[i], h[i + 1], y[i]);
        dc[i] = e[i] * h[i + 1];
      }
#pragma unroll
      for (int i = stretch - 1; i >= 0; --i) {
        const float m = fmaf(c[i], e[i], m_[s]);
        db[i] = m * dt_u[i];
        m_b[i] = fmaf(m, b[i], m_b[i]);
        m_[s] = a[i] * m;
        const float dexponent = m_[s] * h[i];
        da = fmaf(dexponent, dt[i], da);
        ddecay[i] = fmaf(dexponent, rate_[s], ddecay[i]);
      }
      da_[s] += da;
      if (Spec::constant_b) db_[s] += sum_of_steps(db);
      if (Spec::constant_c) dc_[s] += sum_of_steps(dc);
      if (!Spec::constant_b) channel_sum(floats, 0, s, step) = sum_of_channels(db);
      if (!Spec::constant_c) channel_sum(floats, 1, s, step) = sum_of_channels(dc);
    }
    if (Spec::z) keep_state_sums(floats.y, step, y, has_first_states);
    keep_state_sums(floats.m_b, step, m_b, has_first_states);
    keep_state_sums(floats.ddecay, step, ddecay, has_first_states);
  }

  static FUSEJIT_DEVICE float sum_of_steps(const Stretch& values) {
    return ((values[0] + values[1]) + (values[2] + values[3])) +
           ((values[4] + values[5]) + (values[6] + values[7]));
  }

  // Leaves each lane the sum for step warp_lane().
  static FUSEJIT_DEVICE float sum_of_channels(const Stretch& values) {
    return values.fold<8>().fold<4>().fold<1>()[0];
  }

  static FUSEJIT_DEVICE void keep_state_sums(FloatTile<Spec::channels, Spec::steps>& tile, int step,
                                             const Stretch& values, bool has_first_states) {
    Floats<2> pair = values.fold<16>().fold<2>();
    auto& kept = reinterpret_cast<Floats<2>*>(&tile(lane(), step))[part()];
    if (!has_all_states && !has_first_states) pair = {pair[0] + kept[0], pair[1] + kept[1]};
    kept = pair;
  }

  static FUSEJIT_DEVICE void add_atomically(float* target, const Quad& quad) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(quad[0]),
                 "f"(quad[1]), "f"(quad[2]), "f"(quad[3])
                 : "memory");
#else
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target + i), "f"(quad[i]) : "memory");
#endif
  }

  const ScanBackwardArgs& args_;
  const Segment<Spec>& block_;
  float rate_[count], h_[count], da_[count];
  float m_[count];                                     // It has been through its step's decay.
  float b_[count], c_[count], db_[count], dc_[count];  // For a constant B or C.
};

}  // namespace fusejit
