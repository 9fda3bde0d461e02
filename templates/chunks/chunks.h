// What the kernels of chunked recurrences leave each other, and the arguments of their scans.
//
// The words are Mamba-2's: x is added to a state along B, with a weight dt, and C reads the state.
// A chunk is 64 steps of a sequence, a slice 64 channels of a head, a panel 64 states, and a part
// of the state one or two panels. The delta rule first solves for its x.
#pragma once

#include "templates/chunks/sequences.h"
#include "templates/tiles/rows_view.h"

namespace fusejit {

// What one head does over one chunk. For fp32 the logarithms are doubles, whose differences keep a
// float's precision.
template <class Log, bool solves>
struct alignas(16) Steps {
  Log log[64];  // Of the decay from the chunk's start through each step, in base 2.
  float dt[64];
  float weights[solves ? 5 : 2][64];  // See steps.cuh.
  unsigned long long resets;          // A bit for each step at which seq_idx changes.
  float decay;                        // Over the whole chunk.
};

// What the elements of one part's checkpoints are multiples of. See ssd/checkpoints.cuh.
struct alignas(16) CheckpointUnits {
  float by_warp[4];
};

// A reverse scan gives x's gradient. It has dy for x, C for B and B for C, and the last state's
// gradient for the first state.
struct ChunkScanArgs {
  RowsView x, B, C, z, out;
  View D, first_state, last_state;
  Sequences sequences;
  const void* steps;
  const void* inverses;  // The delta rule's: [chunk slots, heads] tiles.
  void* checkpoints;  // [chunk slots, slices, panels] tiles: the state as the scan enters a chunk.
  float* summaries;   // [cuts, slices, panels] tiles, and `decays` is [cuts, slices].
  float* decays;
  int heads, group_heads;
  int first_head, slices;  // Of this launch.
  int span;                // A segment's steps.
  bool reverse;
  CheckpointUnits* units = nullptr;  // [chunk slots, slices, parts]
};

}  // namespace fusejit
