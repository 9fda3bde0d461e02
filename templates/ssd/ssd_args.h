// The arguments of the kernels of Mamba-2's scan, and what they leave each other in the workspace.
//
// A chunk is 64 steps of a sequence, a slice 64 channels of a head, a panel 64 states, and a part
// of the state one or two panels.
#pragma once

#include "templates/tiles/rows_view.h"
#include "templates/tiles/sequences.h"

namespace fusejit {

// What one head does over one chunk. For fp32 the logarithms are doubles, whose differences keep a
// float's precision.
template <class Log>
struct alignas(16) Steps {
  Log log[64];  // Of the decay from the chunk's start through each step, in base 2.
  float dt[64];
  // What is left of the first state at each step; and of each step's x, dt and all, at the end.
  float weights[2][64];
  unsigned long long resets;  // A bit for each step at which seq_idx changes.
  float decay;                // Over the whole chunk.
};

// What one slice and some panels add to the gradient of one chunk's steps. Pairs are of C's side,
// which is where a step's output reads the past, and of B's, where its input reaches the future.
template <class Log>
struct StepTerms {
  Log within[2][64];     // By way of other steps of the chunk; on B's side, without the step's dt.
  float through[2][64];  // By way of the state at that end, without the step's weight.
  float own[64];         // A step's effect on its own output, without its dt.
  float skip[64];        // The gradient of D: for each channel if D has those, or else by step.
  float passing[8];      // Each warp's part of <first state, last state's gradient>.
};

struct SsdStepsArgs {
  View dt, A, dt_bias, seq_idx;
  Sequences sequences;
  void* steps;  // [chunk slots, heads]
  int heads;
  float dt_min, dt_max;
  bool dt_softplus;
};

// A reverse scan gives x's gradient. It has dy for x, C for B and B for C, and the last state's
// gradient for the first state.
struct SsdScanArgs {
  RowsView x, B, C, z, out;
  View D, first_state, last_state;
  Sequences sequences;
  const void* steps;
  void* checkpoints;  // [chunk slots, slices, panels] tiles: the state as the scan enters a chunk.
  float* summaries;   // [cuts, slices, panels] tiles, and `decays` is [cuts, slices].
  float* decays;
  int heads, group_heads;
  int first_head, slices;  // Of this launch.
  int span;                // A segment's steps.
  bool reverse;
};

struct SsdGateArgs {
  RowsView dy, z, dz, gated_dy;  // dz first holds the output before the gate.
  long long packets;
  unsigned first_head, heads, length;
};

// Pairs are of C's side and of B's. A split is a run of one group's heads.
struct SsdProductsArgs {
  RowsView in[2];   // dy and x.
  RowsView bc[2];   // C and B.
  RowsView dbc[2];  // Their gradients, if there is one partial sum.
  Sequences sequences;
  const void* steps;
  const void* checkpoints[2];  // The states, and their gradients.
  // [partial_count, batch, length, groups, panels * 64]. A group's splits take those in turn, and
  // add to what an earlier launch left there.
  float* partials[2];
  long long partial_spacing;
  void* terms;  // [chunk slots, heads, slices of a head, parts of the state]
  int heads, groups, group_splits, partial_count;
  int first_split, splits, first_head, slices;  // Of this launch.
  bool has_channel_d;
};

struct SsdStepGradientsArgs : SsdStepsArgs {
  View ddt;
  const void* terms;
  float* dA;  // [runs, heads], as is ddt_bias. dD may have the channels too.
  float* ddt_bias;
  float* dD;
  int slots, run_slots;
  bool has_channel_d;
};

}  // namespace fusejit
