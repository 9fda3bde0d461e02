// The arguments of the convolution's kernels.
#pragma once

#include "templates/core/view.h"

namespace fusejit {

// Each row of the batch is cut into runs of Spec::steps steps, which are numbered through the
// batch.
struct ConvArgs {
  View x, weight, bias, seq_idx, initial_states;
  View out, final_states;  // In the backward pass: dx, and the gradient of the final states.
  int channels, length;
  int lead;  // How many steps before step 0 a row's first run begins.
  Divisor row_runs;
  unsigned runs;
  unsigned block_runs;     // A block takes this many consecutive runs, of some of the channels.
  Divisor channel_blocks;  // The blocks that share a run.
};

struct ConvBackwardArgs : ConvArgs {
  View dy, dinitial_states;
  float* partials;  // [split, width + 1, channels]: the sums for the taps, and then for the bias.
};

struct ConvUpdateArgs {
  View out, x, state, weight, bias, cache_seqlens, state_indices;
  int channels, length, slots;
  Divisor channel_blocks;
};

}  // namespace fusejit
