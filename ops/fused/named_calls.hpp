/// The calls of the generated built-in ops, for callers that know them only from the registry.
#pragma once

#include "ops/fused/named_ops.hpp"

namespace fusejit::named {

extern const Calls layer_norm_calls, layer_norm_backward_calls, rope_calls, rope_backward_calls,
    softmax_calls, softmax_backward_calls, cross_entropy_calls, cross_entropy_backward_calls,
    quantize_fp8_calls;

}  // namespace fusejit::named
