// The arguments of the gated delta rule's kernels, and what they leave each other in the workspace.
// In chunks.h's words a key is B, a query C, a value's size the head's and a key's the state's.
#pragma once

#include "templates/chunks/chunks.h"

namespace fusejit {

struct DeltaStepsArgs {
  RowsView qk[2];
  View g, beta;
  Sequences sequences;
  void* steps;  // [chunk slots, heads], as are the inverses, which are tiles.
  void* inverses;
  int heads, key_heads;
  float scale;
  bool l2_norm;
};

// What one slice and one part add to the gradient of a chunk's steps. A step reads the past twice,
// with its query and with its key, and pairs are of those two readers.
template <class Log>
struct DeltaTerms {
  Log reading[2][64];    // The paths from other steps of the chunk to this one.
  Log read[2][4][64];    // Each warp's share of those from this one, without its dt.
  float through[3][64];  // By way of the first state, and then of the last; without the weights.
  float own[64];     // A step's effect on its own output, without its dt and the query's factor.
  float passing[4];  // Each warp's part of <first state, last state's gradient>.
};

struct DeltaGradientsArgs : DeltaStepsArgs {
  RowsView in[3];  // The output's gradient, the values', and the errors.
  RowsView dqk[2];
  View dg, dbeta;
  const void* checkpoints[2];  // The states, and their gradients.
  void* terms;                 // [chunk slots, heads, slices of a head, parts of the state]
};

struct DeltaNormArgs {
  View given[2], results[2];  // q and k; and those normalised, or their gradients.
  long long vectors;          // Of q.
  int length, key_heads;
  bool were_normalised;
};

// q and k are [batch, length, key heads, key size], and the state [slots, heads, key size, value
// size].
struct DeltaUpdateArgs {
  RowsView q, k, v, state;
  View g, beta, out, state_indices;
  int length, slots;
  Divisor heads, group_heads;
  float scale;
  bool l2_norm;
};

}  // namespace fusejit
