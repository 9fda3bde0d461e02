// The gradients of g and beta, from their terms.
#include "templates/chunks/steps.cuh"
#include "templates/delta/delta.cuh"

namespace fusejit {

// A warp takes one head's chunk. With a bound of 0 blocks ptxas chooses the occupancy, for which
// it would spill fp64 logs on sm_89.
template <class Spec>
__global__ void __launch_bounds__(Spec::threads, sizeof(LogOf<Spec>) == 8 ? 4 : 0)
    delta_step_gradients(const __grid_constant__ DeltaGradientsArgs args) {
  using Log = LogOf<Spec>;
  constexpr int count = Spec::head_slices * Spec::parts;
  const int head = blockIdx.y * (Spec::threads / warp_size) + threadIdx.x / warp_size;
  wait_for_previous_kernel();
  release_next_kernel();
  const Piece chunk(args.sequences, blockIdx.x, chunk_steps);
  if (head >= args.heads || !chunk.exists()) return;

  const int64 place = int64{blockIdx.x} * args.heads + head;
  const auto& steps = static_cast<const StepsOf<Spec>*>(args.steps)[place];
  const auto* const all = static_cast<const DeltaTerms<Log>*>(args.terms) + place * count;
  Paths<Log> paths = {};
  float passing = 0.0f, ddt[2] = {}, dlog[2];
#pragma unroll 2
  for (int k = 0; k < count; ++k) {
    const DeltaTerms<Log>& terms = all[k];
    passing += terms.passing[threadIdx.x % 4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int step = first_own_step() + i;
      Log read = 0;
#pragma unroll
      for (int share = 0; share < 8; ++share) read += terms.read[share / 4][share % 4][step];
      const float to_end = terms.through[2][step] *
                           decay_to_end(step, steps.log[step], steps.log[chunk_steps - 1], 0);
      paths.ending[i] +=
          steps.weights[of_c][step] * terms.through[by_query][step] +
          steps.weights[of_key][step] * terms.through[by_key][step] +
          (terms.reading[by_query][step] + terms.reading[by_key][step] - steps.dt[step] * read);
      paths.leaving[i] += steps.dt[step] * to_end;
      ddt[i] += read + to_end + steps.weights[of_readers + by_query][step] * terms.own[step];
    }
  }
  paths.find_gradients(warp_sum<4>(passing) * steps.decay, dlog);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int step = first_own_step() + i, row = chunk.sequence.row;
    if (step >= chunk.steps) continue;
    write(dlog[i], args.dg, row, chunk.begin + step, head);
    write(-steps.weights[of_readers + by_key][step] * ddt[i], args.dbeta, row, chunk.begin + step,
          head);
  }
}

}  // namespace fusejit
