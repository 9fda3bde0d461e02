// One step of the selective scan, on a state in memory.
//
// Spec::parts lanes share a channel, each with a run of its states. A thread takes that channel in
// Spec::rows rows of the batch, which share its A, D and bias.
#include "templates/core/view.cuh"
#include "templates/scan/recurrence.cuh"
#include "templates/scan/scan_args.h"

namespace fusejit {

// A thread's run of states, in one row after another. Only the first `real` of them exist.
template <class Spec, class T>
struct StateRun {
  FUSEJIT_DEVICE Pack<T, Spec::run> load(unsigned row) const {
    Pack<T, Spec::run> pack;
    if (!Spec::aligned) pack.load(first + row * row_stride, stride, 0, real);
    if (Spec::aligned && real > 0) pack.load(first + row * row_stride);
    return pack;
  }

  FUSEJIT_DEVICE void store(unsigned row, const Pack<T, Spec::run>& pack) const {
    if (!Spec::aligned) pack.store(first + row * row_stride, stride, 0, real);
    if (Spec::aligned && real > 0) pack.store(first + row * row_stride);
  }

  T* first;
  int64 row_stride, stride;
  int real;
};

template <class Spec, class T = typename Spec::dtype, class S = typename Spec::state_dtype,
          class BC = typename Spec::bc_dtype>
__global__ void __launch_bounds__(Spec::threads)
    selective_state_update(const __grid_constant__ StateUpdateArgs args) {
  constexpr int run = Spec::run, rows = Spec::rows;
  const unsigned head = blockIdx.x / args.head_blocks % args.heads, group = head / args.group_heads;
  const unsigned first_row = blockIdx.x / args.head_blocks / args.heads * rows;
  const unsigned own = (blockIdx.x % args.head_blocks * blockDim.x + threadIdx.x) / Spec::parts;
  // Spare threads repeat the last channel and row, so that whole warps meet in the sums.
  const unsigned channel = min(own, args.head_channels - 1U);
  const auto row_at = [&](unsigned r) { return r == 0 ? 0 : min(r, args.batch - 1 - first_row); };

  const unsigned n = threadIdx.x % Spec::parts * run;
  const int real = Spec::state_size == Spec::parts * run ? run : Spec::state_size - n;
  // An aligned call has unit strides along the states.
  const auto n_in = [&](const View& view, int dim) {
    return Spec::aligned ? n : n * view.stride[dim];
  };
  const StateRun<Spec, S> states{address<S>(args.state, 0, head, channel) + n_in(args.state, 3),
                                 args.state.stride[0], args.state.stride[3], real};
  const auto of_group = [&](const View& view) {
    return StateRun<Spec, BC>{address<BC>(view, first_row, group) + n_in(view, 2), view.stride[0],
                              view.stride[2], real};
  };
  const auto bs = of_group(args.B), cs = of_group(args.C);
  const auto of_row = [&](const View& view, int r) {
    return address<T>(view, first_row, head, channel) + offset_in(view, row_at(r));
  };
  const int64 a_offset = offset_in(args.A, head, channel, n);
  const int64 d_offset = offset_in(args.D, head, channel),
              bias_offset = offset_in(args.dt_bias, head, channel);
  wait_when_ready(of_row(args.x, 0), of_row(args.dt, 0), of_row(args.z, 0), of_row(args.out, 0),
                  states.first, bs.first, cs.first, a_offset, d_offset, bias_offset);
  release_next_kernel();

  int slot[rows];
  Pack<T, 1> x[rows], delta[rows], z[rows];
  Pack<BC, run> b[rows], c[rows];
  Pack<S, run> h[rows];
#pragma unroll
  for (int r = 0; r < rows; ++r)
    slot[r] = slot_of(args.state_indices, first_row + row_at(r), args.slots);
#pragma unroll
  for (int r = 0; r < rows; ++r) {
    if (own != channel || r != row_at(r)) slot[r] = -1;
    if (slot[r] >= 0) h[r] = states.load(slot[r]);
    delta[r].load(of_row(args.dt, r));
    x[r].load(of_row(args.x, r));
    if (Spec::z) z[r].load(of_row(args.z, r));
    b[r] = bs.load(row_at(r));
    c[r] = cs.load(row_at(r));
  }
  const Elements<1> skip_weight(args.D, d_offset);
  const Elements<1> bias(args.dt_bias, bias_offset);
  Pack<fp32, run> a;
  if (Spec::aligned && args.a_is_packed) {
    if (real > 0) a.load(address<fp32>(args.A, 0) + a_offset);
  } else {
    const Elements<run> any(args.A, a_offset, args.A.stride[2], real);
    a = a.from([&](int s) { return any[s]; });
  }
  if (args.a_is_log) a = a.from([&](int s) { return -expf(a[s]); });

#pragma unroll
  for (int r = 0; r < rows; ++r) {
    const float dt = step_size<Spec>(delta[r][0] + bias[0]);
    float y = 0.0f;
    const auto next = Pack<S, run>::from([&](int s) {
      const float value = advance(h[r][s], decay(dt, rate_of(a[s])), dt * x[r][0], b[r][s]);
      if (s < real) y = fmaf(c[r][s], value, y);
      return value;
    });
    if (slot[r] >= 0) states.store(slot[r], next);
    y = fmaf(skip_weight[0], x[r][0], warp_sum<Spec::parts>(y));
    if (Spec::z) y *= silu::value<T>(z[r][0]);
    if (n == 0 && own == channel && r == row_at(r))
      store_one(of_row(args.out, r), slot[r] < 0 ? 0.0f : y);
  }
}

}  // namespace fusejit
