// The arguments of decode_attention's kernels.
#pragma once

#include "templates/core/view.h"

namespace fusejit {

struct AttentionArgs {
  View q, k, v, mask, bias, out;
  float* partials;  // [batch, heads, queries, splits, head_size + 2], unless there is one split.
  float scale;
  int length, splits;
  int group, group_queries;  // For each head of keys: the heads of queries, and all their queries.
  Divisor queries, heads, key_heads, group_blocks;
};

}  // namespace fusejit
