// The arguments of the selective scan's kernels.
#pragma once

#include "templates/core/view.h"

namespace fusejit {

// B and C are [batch, groups, state, length], or if they are constant [channels, state].
struct ScanArgs {
  View u, delta, z, A, B, C, D, delta_bias;
  float* checkpoints;  // [batch, chunks, state, channels]: the state as each chunk begins.
  int channels, length, chunks;
  int group_channels;
  unsigned groups, group_blocks;  // No block has channels of two groups.
  bool a_is_log;
};

// A row of the batch is cut into segments of `span` steps, if the rows alone are too few.
struct ScanForwardArgs : ScanArgs {
  View out, initial_state, last_state;
  unsigned batch;
  int segments, span;
  float* summaries;  // [segments, batch, state + 1, channels]
};

// A row of the batch is cut into segments of whole chunks. Each segment has its partial sums over
// time, and each block of a group its partial sums over channels.
struct ScanBackwardArgs : ScanArgs {
  View dy, dlast_state, du, ddelta, dz;
  unsigned batch, segments;
  int segment_chunks;

  float* summaries;  // [segments, batch, state + 1, channels]
  float* carries;    // [segments, batch, state, channels], as are dA, and dB and dC if constant.
  float* dA;
  float* dB;  // If it varies: [splits, batch, groups, state, chunks * chunk].
  float* dC;
  float* dD;  // [segments, batch, warps, channels]
  float* ddelta_bias;
  long long split_spacing;  // Of a dB or dC that varies. 0 makes all blocks add to one array.
};

// The tensors have heads: the state is [slots, heads, channels, state].
struct StateUpdateArgs {
  View out, state, x, dt, z, A, B, C, D, dt_bias, state_indices;
  int batch, slots, head_channels;
  Divisor heads, group_heads, head_blocks;
  bool a_is_log;
  bool a_is_packed;  // It is fp32, in aligned runs.
};

}  // namespace fusejit
