// The gradients of the selective scan. With a = exp(dt A), e = dy silu(z), and the gradient of the
// state running backwards as m[t] = C[t] e[t] + a[t + 1] m[t + 1]:
//
//   du = D e + dt (m . B)              d dt = u (m . B) + the sum over states of A m a h[t - 1]
//   dB = m dt u and dC = e h, summed over a group's channels;   dA = m a h[t - 1] dt, over time.
//
// A block takes 32 channels through a segment of the sequence, from its end, a chunk at a time. As
// in the forward pass, all threads first share out the chunk's elements. Then, for each batch of
// Spec::tile_states states, ReversePass goes over the chunk again from its checkpoint.
//
// Where there are few channels, the sequence is cut into several segments. summarise_segments()
// then runs first, so that each segment knows the m that reaches its end.
#include "templates/scan/reverse_pass.cuh"

namespace fusejit {

template <class Spec>
struct BackwardShared {
  Tile<typename Spec::dtype, Spec::channels, Spec::steps, Spec::threads> in[4], out[3];
  Tile<typename Spec::bc_dtype, Spec::tile_states, Spec::steps, Spec::threads> bc[2];
  ChunkTiles<Spec> floats;
};

template <class Spec, class T = typename Spec::dtype>
__global__ void __launch_bounds__(Spec::threads, Spec::resident_blocks)
    selective_scan_backward(const __grid_constant__ ScanBackwardArgs args) {
  using Values = Share<Spec::channels, Spec::steps, Spec::threads>;
  constexpr int warps = Spec::threads / warp_size;
  auto& shared = shared_memory<BackwardShared<Spec>, Spec>();
  auto& floats = shared.floats;
  const Segment<Spec> block(args, blockIdx.x);
  if (threadIdx.x == 0) {
    block.aim_by_channel(shared.in[of_u], args.u);
    block.aim_by_channel(shared.in[of_delta], args.delta);
    block.aim_by_channel(shared.in[of_z], args.z);
    block.aim_by_channel(shared.in[of_dy], args.dy);
    block.aim_by_channel(shared.out[of_u], args.du);
    block.aim_by_channel(shared.out[of_delta], args.ddelta);
    block.aim_by_channel(shared.out[of_z], args.dz);
    block.aim_by_state(shared.bc[of_b], args.B, Spec::constant_b);
    block.aim_by_state(shared.bc[of_c], args.C, Spec::constant_c);
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int lane = threadIdx.x % Spec::channels;
  const float skip_weight = block.parameters(args.D, lane)[0];
  const float bias = block.parameters(args.delta_bias, lane)[0];
  float dskip_weight = 0.0f, dbias = 0.0f;
  ReversePass<Spec> reverse(args, block);

  // A turn stores the gradients of one chunk, works on the one before, and fetches the one before
  // that. The first turn only fetches, and the last only stores.
  for (int chunk = block.end_chunk; chunk >= block.first_chunk - 1; --chunk) {
    const int step = chunk * Spec::steps;
    const bool has_this = chunk >= block.first_chunk && chunk < block.end_chunk;
    const Extent extent = block.by_channel(step);
    Values u, dt_slope, dy_slope;
    if (has_this) {
      const auto in = [&](int which) { return shared.in[which].load(shared.in[which].place()); };
      const auto new_u = in(of_u), new_delta = in(of_delta), new_dy = in(of_dy), new_z = in(of_z);
      u = new_u.values().within(extent);
      const Values delta = new_delta.values(), dy = new_dy.values(), z = new_z.values();
      const Values dt = step_sizes<Spec>(delta, bias, extent);
      dt.put(floats.dt);
      Values::from([&](int q, int i) { return dt[q][i] * u[q][i]; }).put(floats.dt_u);
      gated<Spec>(dy, z).within(extent).put(floats.e);
      dy_slope = Values::from([&](int q, int i) { return dy[q][i] * silu::slope<T>(z[q][i]); });
      dt_slope = Values::from([&](int q, int i) {
        return Spec::softplus ? softplus::slope<T>(delta[q][i] + bias) : 1.0f;
      });
    }

#pragma unroll 1
    for (int n = 0; n < Spec::state_size; n += Spec::tile_states) {
      if (has_this) {
        reverse.resume(chunk, n);
        if (!Spec::constant_b) shared.bc[of_b].read().within(block.by_state(step, n)).put(floats.b);
        if (!Spec::constant_c) shared.bc[of_c].read().within(block.by_state(step, n)).put(floats.c);
      }
      __syncthreads();

      const bool is_last = !has_this || n + Spec::tile_states >= Spec::state_size;
      if (n == 0 && chunk > block.first_chunk)
        fetch_all<warps>(shared.in, block.by_channel(step - Spec::steps));
      if (!is_last || chunk > block.first_chunk) {
        const Extent next = is_last ? block.by_state(step - Spec::steps)
                                    : block.by_state(step, n + Spec::tile_states);
        fetch_all<warps>(shared.bc, next, 4);
      }
      if (n == 0 && chunk + 1 < block.end_chunk)
        store_all<warps>(shared.out, block.by_channel(step + Spec::steps), 6);
      if (has_this) reverse.run(floats, chunk, n);
      wait_for_copies();
      __syncthreads();
      if (!has_this) break;
      reverse.write_channel_sums(floats, step, n);
    }
    if (!has_this) continue;

    Values du, ddelta, dz;
    Values::for_each([&](int q, int row, int first) {
      const Quad dt = floats.dt(row, first), e = floats.e(row, first), y = floats.y(row, first);
      const Quad m_b = floats.m_b(row, first), ddecay = floats.ddecay(row, first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        du[q][i] = fmaf(dt[i], m_b[i], skip_weight * e[i]);
        ddelta[q][i] = fmaf(u[q][i], m_b[i], ddecay[i] * (1.0f / log2_e)) * dt_slope[q][i];
        dz[q][i] = dy_slope[q][i] * fmaf(skip_weight, u[q][i], y[i]);
        dskip_weight = fmaf(e[i], u[q][i], dskip_weight);
        if (first + i < extent.real_steps) dbias += ddelta[q][i];
      }
    });
    shared.out[of_u].write(du);
    shared.out[of_delta].write(ddelta);
    if (Spec::z) shared.out[of_z].write(dz);
  }

  release_next_kernel();
  if (lane >= block.channels) return;
  const int64 partial = int64{block.sequence} * warps + threadIdx.x / warp_size;
  args.dD[partial * args.channels + block.first + lane] = dskip_weight;
  args.ddelta_bias[partial * args.channels + block.first + lane] = dbias;
}

}  // namespace fusejit
