// Turns the summaries of a sequence's segments into the states at its cuts. A thread takes four
// elements of one slice's state from cut to cut.
#include "templates/chunks/steps.cuh"

namespace fusejit {

template <class Spec>
__global__ void __launch_bounds__(Spec::threads)
    join_summaries(const __grid_constant__ ChunkScanArgs args) {
  using Four = Pack<fp32, 4>;
  constexpr int at_once = 8;
  wait_for_previous_kernel();
  release_next_kernel();
  const Sequence sequence(args.sequences, blockIdx.x / args.slices);
  const int cuts = sequence.pieces(args.span) - 1, first_cut = sequence.first_cut(args.span);
  if (cuts < 2) return;
  const auto place = [&](int turn) {
    return int64{first_cut + (args.reverse ? cuts - 1 - turn : turn)} * args.slices +
           blockIdx.x % args.slices;
  };
  const auto own = [&](int turn) {
    return reinterpret_cast<fp32*>(args.summaries) + place(turn) * (Spec::panels * 64 * 64) +
           (blockIdx.y * Spec::threads + threadIdx.x) * 4;
  };

  Four state;
  state.load(own(0));
  for (int first = 1; first < cuts; first += at_once) {
    Four summaries[at_once];
    float decays[at_once];
#pragma unroll
    for (int k = 0; k < at_once; ++k) {
      summaries[k].load(own(min(first + k, cuts - 1)));
      decays[k] = args.decays[place(min(first + k, cuts - 1))];
    }
#pragma unroll
    for (int k = 0; k < at_once; ++k) {
      state = Four::from([&](int i) { return fmaf(decays[k], state[i], summaries[k][i]); });
      if (first + k < cuts) state.store(own(first + k));
    }
  }
}

}  // namespace fusejit
