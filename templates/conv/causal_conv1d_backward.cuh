// The gradients of the causal convolution. With g = dy f'(the output before its activation):
//
//   dx[t] = the sum over k of weight[k] g[t + (width - 1) - k]
//   dweight[k] = the sum over t of g[t] x[t - (width - 1) + k], and dbias = the sum of g.
//
// conv.cuh maps the patches to threads. A thread works out g again for the steps just past its run,
// and so needs nothing from its neighbours. The gradient of the initial states is dx before step 0.
// Each block leaves its partial sums in the workspace, and partial_sums.cuh adds those up.
#include "templates/conv/conv.cuh"

namespace fusejit {

// A thread's part of dweight, and after it of dbias.
template <class Spec>
struct FilterSums {
  FUSEJIT_CONSTANT int terms = Spec::width + 1;

  FUSEJIT_DEVICE void write_partials(const ConvBackwardArgs& args,
                                     const Worker<Spec>& worker) const {
    float* partials = args.partials + int64{worker.split} * terms * args.channels + worker.channel;
    const bool is_real = worker.channel < args.channels;
    if constexpr (Spec::along_time) {
#pragma unroll
      for (int k = 0; k < terms; ++k) {
        const float total = warp_sum<warp_size>(sum[0][k]);
        if (threadIdx.x == 0 && is_real) partials[int64{k} * args.channels] = total;
      }
    } else {
      __shared__ float by_warp[Spec::warps][terms * Spec::channels][warp_size];
#pragma unroll
      for (int i = 0; i < terms * Spec::channels; ++i)
        by_warp[threadIdx.y][i][threadIdx.x] = sum[i % Spec::channels][i / Spec::channels];
      __syncthreads();
      for (int i = threadIdx.y; i < terms * Spec::channels && is_real; i += Spec::warps) {
        float total = 0.0f;
#pragma unroll
        for (const auto& warp : by_warp) total += warp[i][threadIdx.x];
        partials[int64{i / Spec::channels} * args.channels + i % Spec::channels] = total;
      }
    }
  }

  float sum[Spec::channels][terms] = {};
};

// The final states are the last samples, so their gradient adds to those samples'.
template <class Spec, class T = typename Spec::dtype>
FUSEJIT_DEVICE void add_final_states(float (&dx)[Spec::channels][Spec::steps], const ConvArgs& args,
                                     Run<Spec> run) {
  if (Spec::seq_idx || args.final_states.data == nullptr) return;
  run.first -= args.length;
  if (run.first + Spec::steps <= 1 - Spec::width) return;
  Patch<Spec, T> dfinal;
  dfinal.load_states(args.final_states, run);
#pragma unroll
  for (int c = 0; c < Spec::channels; ++c) {
#pragma unroll
    for (int step = 0; step < Spec::steps; ++step) dx[c][step] += dfinal(c, step);
  }
}

template <class Spec, class T = typename Spec::dtype, class F = typename Spec::activation>
__global__ void __launch_bounds__(Spec::warps* warp_size, Spec::resident_blocks)
    causal_conv1d_backward(const __grid_constant__ ConvBackwardArgs args) {
  constexpr int history = Spec::width - 1;
  const Worker<Spec> worker(args);
  FilterSums<Spec> sums;
  wait_for_previous_kernel();

  if (worker.channel < args.channels) {
    const Filter<Spec> filter(args, worker.channel);
    for (unsigned index = worker.begin; index < worker.end; index += worker.step) {
      const Run<Spec> run(args, worker.channel, index);
      Signal<Spec, history> x;
      Patch<Spec, T, 0, history> dy;
      x.load_whole_packs(args, run);
      dy.load_whole_packs(args.dy, run, args.length);
      x.load_the_rest(args, run);
      dy.load_the_rest(args.dy, run, args.length);

      float dx[Spec::channels][Spec::steps] = {};
#pragma unroll
      for (int step = 0; step < Spec::steps + history; ++step) {
#pragma unroll
        for (int c = 0; c < Spec::channels; ++c) {
          const float slope = F::template slope<T>(filter.apply(x, c, step));
          const float g = x.reaches(step, step) ? dy(c, step) * slope : 0.0f;
          if (step < Spec::steps) sums.sum[c][Spec::width] += g;
#pragma unroll
          for (int k = 0; k < Spec::width; ++k) {
            const int source = step - history + k;
            if (step < Spec::steps) sums.sum[c][k] += g * x.under_tap(c, step, k);
            if (source >= 0 && source < Spec::steps && x.reaches(source, step))
              dx[c][source] += filter.tap(c, k) * g;
          }
        }
      }
      add_final_states(dx, args, run);
      const auto rounded = Patch<Spec, T>::from([&](int c, int step) { return dx[c][step]; });
      rounded.store(args.out, run, args.length);
      if constexpr (!Spec::seq_idx) rounded.store_states(args.dinitial_states, run);
    }
  }
  release_next_kernel();
  if (args.partials != nullptr) sums.write_partials(args, worker);
}

}  // namespace fusejit
