// The arguments of the kernels of Mamba-2's scan, and what they leave each other in the workspace.
#pragma once

#include "templates/chunks/chunks.h"

namespace fusejit {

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
  const CheckpointUnits* units[2];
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
