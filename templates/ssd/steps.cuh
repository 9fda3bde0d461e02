// From dt to the decays that the other kernels read, and from their terms back to dt's gradient.
//
// A warp takes one head's chunk. A block's warps have neighbouring heads, which share dt's cache
// lines.
#include "templates/chunks/steps.cuh"
#include "templates/ssd/ssd_args.h"

namespace fusejit {

// A lane's two step sizes, and their slopes. They are 0 past the chunk's end.
struct StepSizes {
  FUSEJIT_DEVICE StepSizes(const SsdStepsArgs& args, const Piece& chunk, int head) {
    const int real = chunk.steps_to_read() - first_own_step();
    const Elements<2> given(
        args.dt, offset_in(args.dt, chunk.sequence.row, chunk.begin + first_own_step(), head),
        args.dt.stride[1], real);
    const float bias = Elements<1>(args.dt_bias, offset_in(args.dt_bias, head))[0];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float biased = given[i] + bias;
      const float free = args.dt_softplus ? softplus::value<fp32>(biased) : biased;
      const bool is_low = free < args.dt_min;
      const bool is_high = free > args.dt_max;
      dt[i] = i >= real ? 0.0f : is_high ? args.dt_max : is_low ? args.dt_min : free;
      slope[i] = i >= real || is_low || is_high ? 0.0f
                 : args.dt_softplus             ? softplus::slope<fp32>(biased)
                                                : 1.0f;
    }
  }

  float dt[2], slope[2];
};

FUSEJIT_DEVICE unsigned long long resets_in(const View& seq_idx, const Piece& chunk) {
  if (seq_idx.data == nullptr) return 0;
  const auto half = [&](int step) -> unsigned long long {
    const int* own = address<int>(seq_idx, chunk.sequence.row, chunk.begin + step);
    return __ballot_sync(0xffffffffU, step < chunk.steps_to_read() && chunk.index + step > 0 &&
                                          own[0] != own[-seq_idx.stride[1]]);
  };
  const int lane = threadIdx.x % warp_size;
  return half(lane) | half(lane + warp_size) << warp_size;
}

template <class Spec>
__global__ void __launch_bounds__(Spec::threads)
    ssd_steps(const __grid_constant__ SsdStepsArgs args) {
  using Log = LogOf<Spec>;
  const int head = blockIdx.y * (Spec::threads / warp_size) + threadIdx.x / warp_size;
  wait_for_previous_kernel();
  release_next_kernel();
  const Piece chunk(args.sequences, blockIdx.x, chunk_steps);
  if (head >= args.heads || !chunk.exists()) return;

  const Log rate = Elements<1>(args.A, offset_in(args.A, head))[0] * Log(1.4426950408889634);
  const StepSizes sizes(args, chunk, head);
  const unsigned long long resets = resets_in(args.seq_idx, chunk);
  write_steps(static_cast<StepsOf<Spec>*>(args.steps)[int64{blockIdx.x} * args.heads + head],
              {sizes.dt[0] * rate, sizes.dt[1] * rate}, sizes.dt, {1.0f, 1.0f}, resets);
}

// A warp takes a run of slots, and leaves partial sums for A, D and dt_bias.
template <class Spec>
__global__ void __launch_bounds__(Spec::threads)
    ssd_step_gradients(const __grid_constant__ SsdStepGradientsArgs args) {
  const int head = blockIdx.y * (Spec::threads / warp_size) + threadIdx.x / warp_size;
  using Log = LogOf<Spec>;
  const int first = first_own_step();
  wait_for_previous_kernel();
  release_next_kernel();
  if (head >= args.heads) return;

  const float a = Elements<1>(args.A, offset_in(args.A, head))[0];
  float dA = 0.0f, ddt_bias = 0.0f, dD[Spec::head_slices][2] = {};
  const int first_slot = blockIdx.x * args.run_slots;
  for (int slot = first_slot; slot < min(first_slot + args.run_slots, args.slots); ++slot) {
    const Piece chunk(args.sequences, slot, chunk_steps);
    if (!chunk.exists()) continue;
    const int64 place = int64{slot} * args.heads + head;
    const auto& steps = static_cast<const StepsOf<Spec>*>(args.steps)[place];
    const StepSizes sizes(args, chunk, head);

    Log within[2][2] = {};
    float through[2][2] = {}, own[2] = {}, passing = 0.0f;
#pragma unroll
    for (int part = 0; part < Spec::head_slices * Spec::parts; ++part) {
      const auto& terms = static_cast<const StepTerms<Log>*>(
          args.terms)[place * Spec::head_slices * Spec::parts + part];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          within[side][i] += terms.within[side][first + i];
          through[side][i] += terms.through[side][first + i];
        }
        own[i] += terms.own[first + i];
        if (part % Spec::parts == 0) dD[part / Spec::parts][i] += terms.skip[first + i];
      }
      passing += terms.passing[threadIdx.x % 8];
    }
    passing = warp_sum<8>(passing) * steps.decay;

    Paths<Log> paths;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      through[of_b][i] *=
          decay_to_end(first + i, steps.log[first + i], steps.log[chunk_steps - 1], steps.resets);
      paths.ending[i] = steps.weights[of_c][first + i] * through[of_c][i] +
                        (within[of_c][i] - sizes.dt[i] * within[of_b][i]);
      paths.leaving[i] = sizes.dt[i] * through[of_b][i];
    }
    float dlog[2];
    paths.find_gradients(passing, dlog);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float ddt =
          sizes.slope[i] * (a * dlog[i] + through[of_b][i] + within[of_b][i] + own[i]);
      dA += sizes.dt[i] * dlog[i];
      ddt_bias += ddt;
      if (first + i < chunk.steps)
        write(ddt, args.ddt, chunk.sequence.row, chunk.begin + first + i, head);
    }
  }

  const int64 place = int64{blockIdx.x} * args.heads + head;
  float whole_dD = 0.0f;
#pragma unroll
  for (int i = 0; i < 2 * Spec::head_slices; ++i) {
    whole_dD += dD[i / 2][i % 2];
    if (const int channel = i / 2 * 64 + first + i % 2;
        args.has_channel_d && channel < Spec::head_size)
      args.dD[place * Spec::head_size + channel] = dD[i / 2][i % 2];
  }
  dA = warp_sum<warp_size>(dA);
  ddt_bias = warp_sum<warp_size>(ddt_bias);
  whole_dD = warp_sum<warp_size>(whole_dD);
  if (first != 0) return;
  args.dA[place] = dA;
  args.ddt_bias[place] = ddt_bias;
  if (!args.has_channel_d) args.dD[place] = whole_dD;
}

}  // namespace fusejit
