// h = exp(dt A) h + dt u B, and out = (C . h + D u) silu(z), for each channel.
//
// A block walks along Spec::channels channels, a tile of Spec::steps steps at a time. The limit is
// one exponential per state and step, so some of its warps do nothing else.
//
// Scanners: a thread keeps some of the states of Spec::own_channels channels in its registers, and
// Spec::parts threads make up a channel. They read dt, dt u, B and C from tiles of floats, and
// each leaves its part of C . h there. What they load from shared memory comes back by the same way
// as the exponentials, and its time adds to theirs; so they load as little as they can.
//
// Feeders: Spec::feeders threads share out the elements. While one tile is scanned, they finish the
// one before, fill a second set of them for the one after, and fetch the one after that. Only
// they see types and layouts.
#include "templates/scan/scan.cuh"

namespace fusejit {

template <class Spec>
struct FloatTiles {
  // The padding puts the parts of a channel on different banks.
  struct ByChannel : FloatTile<Spec::channels, Spec::steps> {
    Quad padding[4];
  };

  // Two parts are in one warp, so they can write over what they have read.
  FUSEJIT_CONSTANT int first_y = Spec::parts == 2 ? 0 : 2;

  FUSEJIT_DEVICE ByChannel& dt() { return by_channel[0]; }
  FUSEJIT_DEVICE ByChannel& dt_u() { return by_channel[1]; }
  FUSEJIT_DEVICE ByChannel& y(int part) { return by_channel[first_y + part]; }

  ByChannel by_channel[first_y + Spec::parts];
  FloatTile<Spec::tile_states, Spec::steps> b, c;
};

template <class Spec>
struct ScanShared {
  Tile<typename Spec::dtype, Spec::channels, Spec::steps, Spec::feeders> in[3], out[1];
  Tile<typename Spec::bc_dtype, Spec::tile_states, Spec::steps, Spec::feeders> bc[2];
  FloatTiles<Spec> floats[2];
  float skip_weight[Spec::channels], bias[Spec::channels];
};

// Unlike __syncthreads(), whole warps may reach it from different places.
template <int barrier, int threads>
FUSEJIT_DEVICE void meet() {
  asm volatile("bar.sync %0, %1;" ::"n"(barrier), "n"(threads) : "memory");
}

template <class Spec>
FUSEJIT_DEVICE void meet_block() {
  meet<1, Spec::threads>();
}

template <class Spec>
class Scanner {
 public:
  FUSEJIT_DEVICE Scanner(const ScanForwardArgs& args, const ScanBlock<Spec>& block)
      : args_(args), block_(block) {
#pragma unroll
    for (int k = 0; k < Spec::own_channels; ++k) {
      const auto parameters = [&](const View& view) {
        return block.template parameters<count>(view, lane(k), part(), Spec::parts);
      };
      const auto a = parameters(args.A);
      const auto h = block.template states<count>(args.initial_state, block.sequence, lane(k),
                                                  part(), Spec::parts);
      const auto b = Spec::constant_b ? parameters(args.B) : a;
      const auto c = Spec::constant_c ? parameters(args.C) : a;
#pragma unroll
      for (int s = 0; s < count; ++s)
        states_[k][s] = {rate_of(a[s], args.a_is_log), h[s], b[s], c[s]};
    }
  }

  FUSEJIT_DEVICE void scan(FloatTiles<Spec>& floats, Extent extent) {
#pragma unroll 1
    for (int first = 0; first < extent.real_steps; first += Spec::chunk) {
      const int at = extent.first_step + first, end = min(first + Spec::chunk, extent.real_steps);
      if (args_.checkpoints != nullptr && at % Spec::chunk == 0)
        store(block_.checkpoint(args_, (block_.begin + at) / Spec::chunk, 0, 0), 1, args_.channels);
#pragma unroll 1
      for (int step = first; step < end; step += Spec::stretch) scan_stretch(floats, step);
      if (Spec::steps <= Spec::chunk) break;
    }
  }

  FUSEJIT_DEVICE void write_last_state() const {
    const View& last = args_.last_state;
    if (last.data != nullptr && block_.begin + block_.length == args_.length)
      store(address<float>(last, block_.batch, block_.first), last.stride[1], last.stride[2]);
  }

 private:
  FUSEJIT_CONSTANT int count = Spec::tile_states / Spec::parts;
  FUSEJIT_CONSTANT int lanes = Spec::channels / Spec::own_channels;

  struct State {
    float rate, h;
    float b, c;  // If they are constant.
  };

  // A load takes half the time if the threads that differ in bit 0, or those that differ in bit 1,
  // share an address. So bit 0 tells channels apart, and bit 1 parts.
  static FUSEJIT_DEVICE unsigned pair() {
    return (threadIdx.x - Spec::feeders) / 4 * 2 + threadIdx.x % 2;
  }
  static FUSEJIT_DEVICE int lane(int k) { return pair() % lanes + k * lanes; }
  static FUSEJIT_DEVICE int part() { return pair() / lanes * 2 + threadIdx.x / 2 % 2; }

  FUSEJIT_DEVICE void store(float* origin, int64 channel_stride, int64 state_stride) const {
#pragma unroll
    for (int k = 0; k < Spec::own_channels; ++k) {
      float* target = origin + lane(k) * channel_stride + part() * state_stride;
      const int real = block_.real_states(lane(k), part(), Spec::parts);
#pragma unroll
      for (int s = 0; s < count; ++s, target += Spec::parts * state_stride) {
        if (s < real) *target = states_[k][s].h;
      }
    }
  }

  FUSEJIT_DEVICE void scan_stretch(FloatTiles<Spec>& floats, int step) {
    Quad y[Spec::stretch / 4][Spec::own_channels] = {};
#pragma unroll
    for (int q = 0; q < Spec::stretch / 4; ++q) scan_quad(floats, step + 4 * q, y[q]);
    if (floats.first_y == 0) __syncwarp();
#pragma unroll
    for (int q = 0; q < Spec::stretch / 4; ++q) {
#pragma unroll
      for (int k = 0; k < Spec::own_channels; ++k)
        floats.y(part())(lane(k), step + 4 * q) = y[q][k];
    }
  }

  FUSEJIT_DEVICE void scan_quad(FloatTiles<Spec>& floats, int step, Quad (&y)[Spec::own_channels]) {
#pragma unroll
    for (int s = 0; s < count; ++s) {
#pragma unroll
      for (int k = 0; k < Spec::own_channels; ++k) {
        State& state = states_[k][s];
        const Quad dt = floats.dt()(lane(k), step), dt_u = floats.dt_u()(lane(k), step);
        const Quad b = quad_of<Spec::constant_b>(floats.b, state.b, s * Spec::parts + part(), step);
        const Quad c = quad_of<Spec::constant_c>(floats.c, state.c, s * Spec::parts + part(), step);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          state.h = advance(state.h, decay(dt[i], state.rate), dt_u[i], b[i]);
          y[k][i] = fmaf(c[i], state.h, y[k][i]);
        }
      }
    }
  }

  const ScanForwardArgs& args_;
  const ScanBlock<Spec>& block_;
  State states_[Spec::own_channels][count];
};

template <class Spec, class T = typename Spec::dtype>
class Feeder {
 public:
  FUSEJIT_DEVICE Feeder(const ScanForwardArgs& args, const ScanBlock<Spec>& block,
                        ScanShared<Spec>& shared)
      : args_(args), block_(block), shared_(shared) {}

  FUSEJIT_DEVICE void feed(int tiles) {
    const auto exists = [&](int tile) { return tile >= 0 && tile < tiles; };
#pragma unroll 1
    for (int next = -1; next < tiles + 2; ++next) {
      wait_for_copies();
      if (next >= 0) meet_block<Spec>();
      const Places places = {{shared_.in[0].place(), shared_.in[1].place(), shared_.in[2].place()},
                             {shared_.bc[0].place(), shared_.bc[1].place()},
                             shared_.out[0].place()};
      FloatTiles<Spec>& floats = shared_.floats[next & 1];
      if (exists(next - 2)) finish(floats, places);
      older_u_ = u_;
      const float bias = exists(next) ? shared_.bias[threadIdx.x % Spec::channels] : 0.0f;
      const Values delta = exists(next) ? read(floats, places, next) : Values();

      meet<2, Spec::feeders>();
      // z is wanted only to finish a tile, so it comes two turns after the others.
      by_warps<warps>(shared_.in, 0, [&](Input& input, int which) {
        if (const int tile = which == of_z ? next - 1 : next + 1; exists(tile))
          input.fetch(extent(tile));
      });
      if (exists(next + 1)) fetch_all<warps>(shared_.bc, state_extent(next + 1), 4);
      if (exists(next - 2)) {
        by_warps<warps>(shared_.out, 3, [&](Input& out, int /*which*/) {
          out.store_in_order(extent(next - 2), !exists(next - 1));
        });
      }
      // A turn of a narrow block is over before memory can answer. Its spare warps ask earlier.
      if (Spec::prefetches && next >= 0 && exists(next + 2) && threadIdx.x / warp_size >= 6) {
        for (int i = threadIdx.x / warp_size - 6; i < 3; i += warps - 6)
          shared_.in[i].prefetch(extent(i == of_z ? next : next + 2));
      }

      if (exists(next)) {
        const Values dt = step_sizes<Spec>(delta, bias, extent(next));
        dt.put(floats.dt());
        Values::from([&](int q, int i) { return dt[q][i] * u_[q][i]; }).put(floats.dt_u());
      }
      // The block's next meeting orders those writes too, but compute-sanitizer loses track of
      // that.
      meet<2, Spec::feeders>();
    }
  }

 private:
  FUSEJIT_CONSTANT int warps = Spec::feeders / warp_size;
  using Input = Tile<T, Spec::channels, Spec::steps, Spec::feeders>;
  using Values = typename Input::Values;

  struct Places {
    Place in[3], bc[2], out;
  };

  FUSEJIT_DEVICE Extent extent(int tile) const { return block_.by_channel(tile * Spec::steps); }
  FUSEJIT_DEVICE Extent state_extent(int tile) const { return block_.by_state(tile * Spec::steps); }

  // Fills the float tiles of B and C, keeps u and gives delta.
  FUSEJIT_DEVICE Values read(FloatTiles<Spec>& floats, const Places& places, int tile) {
    const auto b = shared_.bc[of_b].load(places.bc[of_b]),
               c = shared_.bc[of_c].load(places.bc[of_c]);
    const auto u = shared_.in[of_u].load(places.in[of_u]);
    const auto delta = shared_.in[of_delta].load(places.in[of_delta]);
    if (!Spec::constant_b) b.values().within(state_extent(tile)).put(floats.b);
    if (!Spec::constant_c) c.values().within(state_extent(tile)).put(floats.c);
    u_ = u.values().within(extent(tile));
    return delta.values();
  }

  FUSEJIT_DEVICE void finish(FloatTiles<Spec>& floats, const Places& places) {
    const float skip_weight = shared_.skip_weight[threadIdx.x % Spec::channels];
    const auto gate = shared_.in[of_z].load(places.in[of_z]);
    Values y = Values::from([&](int q, int i) { return skip_weight * older_u_[q][i]; });
    Values::for_each([&](int q, int lane, int step) {
#pragma unroll
      for (int part = 0; part < Spec::parts; ++part) {
        const Quad sum = floats.y(part)(lane, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) y[q][i] += sum[i];
      }
    });
    shared_.out[0].write(gated<Spec>(y, gate.values()), places.out);
  }

  const ScanForwardArgs& args_;
  const ScanBlock<Spec>& block_;
  ScanShared<Spec>& shared_;
  Values older_u_, u_;  // Of the two tiles that are prepared but not finished.
};

template <class Spec>
__global__ void __launch_bounds__(Spec::threads, Spec::resident_blocks)
    selective_scan(const __grid_constant__ ScanForwardArgs args) {
  auto& shared = shared_memory<ScanShared<Spec>, Spec>();
  const ScanBlock<Spec> block(args, blockIdx.x);
  const int tiles = (block.length + Spec::steps - 1) / Spec::steps;
  if (threadIdx.x == 0) {
    block.aim_by_channel(shared.in[of_u], args.u);
    block.aim_by_channel(shared.in[of_delta], args.delta);
    block.aim_by_channel(shared.in[of_z], args.z);
    block.aim_by_channel(shared.out[0], args.out);
    block.aim_by_state(shared.bc[of_b], args.B, Spec::constant_b);
    block.aim_by_state(shared.bc[of_c], args.C, Spec::constant_c);
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (threadIdx.x < Spec::feeders) {
    Feeder<Spec>(args, block, shared).feed(tiles);
    return;
  }
  const int lane = threadIdx.x - Spec::feeders;
  const auto skip_weight = block.parameters(args.D, lane),
             bias = block.parameters(args.delta_bias, lane);
  Scanner<Spec> scanner(args, block);
  if (lane < Spec::channels) {
    shared.skip_weight[lane] = skip_weight[0];
    shared.bias[lane] = bias[0];
  }
  meet_block<Spec>();
  for (int tile = 0; tile < tiles; ++tile) {
    meet_block<Spec>();
    scanner.scan(shared.floats[tile % 2], block.by_channel(tile * Spec::steps));
  }
  meet_block<Spec>();
  release_next_kernel();
  scanner.write_last_state();
}

}  // namespace fusejit
