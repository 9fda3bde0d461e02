// out[t] = f(bias + the sum over k of weight[k] x[t - (width - 1) + k]), for each channel.
//
// conv.cuh maps the patches to threads. A thread loads all Spec::runs of its own before it uses
// any.
#include "templates/conv/conv.cuh"

namespace fusejit {

// The last samples of (initial states, x).
template <class Spec, class T = typename Spec::dtype>
FUSEJIT_DEVICE void write_final_states(const ConvArgs& args, const Run<Spec>& run) {
  constexpr int history = Spec::width - 1;
#pragma unroll 1
  for (int c = run.channel; c < run.channel + Spec::channels; ++c) {
    Pack<T, history> states;
    const int first = args.length - history;
    states.load(address<T>(args.x, run.batch, c) + first * args.x.stride[2], args.x.stride[2],
                -first);
    if (const View& older = args.initial_states; first < 0 && older.data != nullptr)
      states.load(address<T>(older, run.batch, c, args.length), older.stride[2], 0, -first);
    states.store(address<T>(args.final_states, run.batch, c), args.final_states.stride[2]);
  }
}

template <class Spec, class T = typename Spec::dtype, class F = typename Spec::activation>
__global__ void __launch_bounds__(Spec::warps* warp_size, Spec::resident_blocks)
    causal_conv1d(const __grid_constant__ ConvArgs args) {
  const Worker<Spec> worker(args);
  Run<Spec> runs[Spec::runs];
#pragma unroll
  for (int r = 0; r < Spec::runs; ++r)
    runs[r] = Run<Spec>(args, worker.channel, worker.begin + r * worker.step);
  const auto has_run = [&](int r) { return worker.begin + r * worker.step < worker.end; };
  wait_for_previous_kernel();
  if (worker.channel >= args.channels || !has_run(0)) return;

  Signal<Spec, 0> signals[Spec::runs];
#pragma unroll
  for (int r = 0; r < Spec::runs; ++r) {
    if (has_run(r)) signals[r].load_whole_packs(args, runs[r]);
  }
  const Filter<Spec> filter(args, worker.channel);
  release_next_kernel();

#pragma unroll
  for (int r = 0; r < Spec::runs; ++r) {
    if (!has_run(r)) break;
    auto& x = signals[r];
    x.load_the_rest(args, runs[r]);
    Patch<Spec, T>::from([&](int c, int step) {
      return x.reaches(step, step) ? F::template value<T>(filter.apply(x, c, step)) : 0.0f;
    }).store(args.out, runs[r], args.length);
    if (args.final_states.data != nullptr && runs[r].leads) write_final_states(args, runs[r]);
  }
}

}  // namespace fusejit
