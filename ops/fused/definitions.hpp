/// The functions of the generated built-in ops. Those in python/fusejit/_definitions/fused.py must
/// give the same graphs.
#pragma once

#include "fusejit/fuse.hpp"
#include "fusejit/fused_ops.hpp"

namespace fusejit::definitions {

/// Of x, weight, bias and residual; and eps.
const Fused& layer_norm();

/// Of x, cos and sin.
const Fused& rope();
std::array<double, 2> numbers_of(const RopeOptions& options);

const Fused& softmax();

/// Of logits and labels. With `counts` it also gives whether each row counts, for a mean.
const Fused& cross_entropy();
std::array<double, 9> numbers_of(const CrossEntropyOptions& options, bool counts = false);

/// Of x; and the number of groups in a row.
const Fused& quantize_fp8();

/// A group of at least this size is a row of its own, as Python's tracer makes it.
inline constexpr std::int64_t least_row_group = 16;

}  // namespace fusejit::definitions
