// The last steps of the delta rule's backward pass.
#include "templates/chunks/steps.cuh"
#include "templates/delta/delta.cuh"

namespace fusejit {

// The gradients of g and beta, from their terms. A warp takes one head's chunk.
template <class Spec>
__global__ void __launch_bounds__(Spec::threads)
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

// Takes out of dq and dk what lies along q and k, where a vector has several parts and so no block
// of gradients.cuh could. A warp takes one vector of q or of k.
template <class Spec, class T = typename Spec::dtype>
__global__ void __launch_bounds__(Spec::threads)
    delta_norm_gradients(const __grid_constant__ DeltaGradientsArgs args) {
  constexpr int count = (Spec::state_size + warp_size - 1) / warp_size;
  const int64 vector = int64{blockIdx.x} * (Spec::threads / warp_size) + threadIdx.x / warp_size;
  wait_for_previous_kernel();
  release_next_kernel();
  if (vector >= args.rows) return;

  const auto token = static_cast<unsigned>(vector / args.key_heads);
  const int lane = threadIdx.x % warp_size,
            real = (Spec::state_size - lane + warp_size - 1) / warp_size;
  const auto own = [&](const View& view) {
    return address<T>(view, token / args.sequences.length, token % args.sequences.length,
                      vector - int64{token} * args.key_heads, lane);
  };
  const View &given = args.qk[blockIdx.y], &gradient = args.dqk[blockIdx.y];
  Pack<T, count> x, dx;
  x.load(own(given), warp_size * given.stride[3], 0, real);
  dx.load(own(gradient), warp_size * gradient.stride[3], 0, real);
  float dot = 0.0f, squares = 0.0f;
  bool has_gradient = false;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    dot += x[i] * dx[i];
    squares += x[i] * x[i];
    has_gradient |= dx[i] != 0.0f;
  }
  // Outside the sequences there is none, and x may hold anything.
  if (!__any_sync(0xffffffffU, has_gradient)) return;
  const float factor = norm_factor(warp_sum<warp_size>(squares)),
              along = warp_sum<warp_size>(dot) * factor * factor;
  Pack<T, count>::from([&](int i) {
    return dx[i] - along * x[i];
  }).store(own(gradient), warp_size * gradient.stride[3], 0, real);
}

}  // namespace fusejit
