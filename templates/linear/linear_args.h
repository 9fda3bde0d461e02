// The arguments of linear's and linear_allreduce's kernels.
#pragma once

#include "templates/core/row_map.h"
#include "templates/core/view.h"

namespace fusejit {

struct LinearArgs {
  // The first row of a tensor, which is null if it is absent.
  struct Line {
    void* data;
    long long stride;
  };

  Line out, x, residual, bias, weight;
  long long weight_spacing;  // From one output's weights to the next's.
  int in_features, out_features;
  int tile_columns;
  Divisor row_tiles;  // How many tiles lie side by side.
  RowMap<3> map;      // Of out, x and the residual.
};

// Blocks that start while the previous kernel ends ask for the first bytes of each weight row. In
// later ones the requests would only race the loads.
struct HeadStart {
  unsigned blocks;
  int bytes;
};

// A rank's own record, in device memory so that a replayed graph advances it too.
struct RankState {
  unsigned round, finished_blocks, failed;
  unsigned long long shape[4];  // For NCCL to take the maxima of.
};

// In the host's memory, where it can be read while kernels run.
struct RankReport {
  enum Failure : unsigned { none, timed_out, mismatched, nccl_failed };

  unsigned failure;     // A Failure, plus 256 times (the rank at fault + 1) if that is known.
  unsigned nccl_round;  // Tells the NCCL call that is running from others. 0 if none is.
};

// Every rank has an inbox, of [2, ranks, capacity] packets. A packet is one rank's fp32 part of an
// element, and a tag that describes the call. An empty one is 0.
struct ExchangeArgs {
  unsigned long long* inboxes[8];
  RankState* state;
  RankReport* report;
  int rank, ranks, capacity;
  unsigned tag;
  long long first_row, rows;
  unsigned long long timeout_ns;
};

struct NcclGuardArgs {
  RankState* state;
  RankReport* report;
  void* out;
  unsigned long long count, kind;  // Ranks that agree on both make the same call.
};

}  // namespace fusejit
