// What the selective scan and its gradients share: a block's channels, and its inputs' tiles.
#pragma once

#include "templates/core/view.cuh"
#include "templates/scan/recurrence.cuh"
#include "templates/scan/scan_args.h"
#include "templates/scan/tile.cuh"

namespace fusejit {

// The order of arrays of tiles: of the inputs, of their gradients, and of B and C.
enum { of_delta, of_z, of_u, of_dy };
enum { of_b, of_c };

// Spec::channels channels of one group, in one sequence.
template <class Spec>
struct ScanBlock {
  // The grid has the blocks of `sequence` 0, then those of 1, and so on. A sequence is a
  // segment of a row of the batch.
  FUSEJIT_DEVICE ScanBlock(const ScanArgs& args, unsigned index)
      : split(index % args.group_blocks),
        group(index / args.group_blocks % args.groups),
        sequence(index / args.group_blocks / args.groups),
        batch(sequence),
        first(group * args.group_channels + split * Spec::channels),
        channels(min(Spec::channels, args.group_channels - split * Spec::channels)),
        length(args.length) {}

  // It sees only its segment's steps.
  FUSEJIT_DEVICE ScanBlock(const ScanForwardArgs& args, unsigned index)
      : ScanBlock(static_cast<const ScanArgs&>(args), index) {
    batch = sequence % args.batch;
    begin = sequence / args.batch * args.span;
    length = min(args.span, args.length - begin);
  }

  template <class Tile>
  FUSEJIT_DEVICE void aim_by_channel(Tile& tile, const View& view) const {
    tile.aim(address<typename Tile::Type>(view, batch, first, begin), view.stride[1],
             view.stride[2], {0, channels, 0, length});
  }

  template <class Tile>
  FUSEJIT_DEVICE void aim_by_state(Tile& tile, const View& view, bool is_constant) const {
    auto* origin =
        is_constant ? nullptr : address<typename Tile::Type>(view, batch, group, 0, begin);
    tile.aim(origin, view.stride[2], view.stride[3], {0, Spec::state_size, 0, length});
  }

  // How many of a lane's states n, n + spacing, ... exist.
  FUSEJIT_DEVICE int real_states(int lane, int n, int spacing) const {
    return lane < channels ? (Spec::state_size - n + spacing - 1) / spacing : 0;
  }

  // Those states' elements of a tensor that is [channels, state], or one of a [channels].
  template <int count = 1>
  FUSEJIT_DEVICE Elements<count> parameters(const View& view, int lane, int n = 0,
                                            int spacing = 1) const {
    return {view, offset_in(view, first + lane, n), spacing * view.stride[1],
            real_states(lane, n, spacing)};
  }

  // Likewise, of a tensor that is [rows, channels, state].
  template <int count>
  FUSEJIT_DEVICE Elements<count> states(const View& view, int row, int lane, int n,
                                        int spacing) const {
    return {view, offset_in(view, row, first + lane, n), spacing * view.stride[2],
            real_states(lane, n, spacing)};
  }

  FUSEJIT_DEVICE float* checkpoint(const ScanArgs& args, int chunk, int lane, int n) const {
    const int64 row = (int64{batch} * args.chunks + chunk) * Spec::state_size + n;
    return args.checkpoints + row * args.channels + first + lane;
  }

  // Of the segment `later` after this one. State Spec::state_size is the total dt.
  template <class Args>
  FUSEJIT_DEVICE float& summary(const Args& args, int later, int lane, int n) const {
    const int64 row = int64{sequence + later * args.batch} * (Spec::state_size + 1) + n;
    return args.summaries[row * args.channels + first + lane];
  }

  // Of the tile that begins at `step`.
  FUSEJIT_DEVICE Extent by_channel(int step) const {
    return {0, channels, step, min(Spec::steps, length - step), length - step};
  }
  FUSEJIT_DEVICE Extent by_state(int step, int first_state = 0) const {
    return {first_state, min(Spec::tile_states, Spec::state_size - first_state), step,
            min(Spec::steps, length - step), length - step};
  }

  int split, group;
  unsigned sequence;
  int batch;
  int first, channels;  // Its first channel, and how many it has.
  int begin = 0, length;
};

// dt for a thread's share of a tile. It is 0 past the end, so the state stays as it is there.
template <class Spec, class Values>
FUSEJIT_DEVICE Values step_sizes(const Values& delta, float bias, Extent extent) {
  return Values::from([&](int q, int i) { return step_size<Spec>(delta[q][i] + bias); })
      .within(extent);
}

// y silu(z), or y if there is no gate.
template <class Spec, class Values, class T = typename Spec::dtype>
FUSEJIT_DEVICE Values gated(const Values& y, const Values& z) {
  return Values::from(
      [&](int q, int i) { return Spec::z ? y[q][i] * silu::value<T>(z[q][i]) : y[q][i]; });
}

// A quad of B or C, or of the constant that stands for it.
template <bool is_constant, class Tile>
FUSEJIT_DEVICE Quad quad_of(Tile& tile, float constant, int row, int step) {
  return is_constant ? Quad{constant, constant, constant, constant} : tile(row, step);
}

template <class Shared, class Spec>
FUSEJIT_DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) == Spec::shared_bytes, "the host has the wrong size");
  extern __shared__ Quad memory[];
  return *reinterpret_cast<Shared*>(memory);
}

}  // namespace fusejit
