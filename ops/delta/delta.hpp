/// What the gated delta rule, its backward pass and its update share.
#pragma once

#include <cmath>

#include "fusejit/delta.hpp"
#include "ops/core/chunks.hpp"
#include "templates/delta/delta_args.h"

namespace fusejit::delta_op {

inline const std::string inputs = R"(
    q: dtype[batch, length, key_heads, key_size]
    k: like q
    v: dtype[batch, length, heads, value_size]
    g?: [batch, length, heads]
    beta: [batch, length, heads])";
inline const std::string options = R"(
    scale: float
    l2_norm: bool)";

inline const std::vector<Variable> params{
    {"key_size", "", "the width of a key: 1 to 256", 1, 256},
    {"value_size", "key_size", "the width of a value: 1 to 256", 1, 256},
    {"dtype", "", "the type of q, k and v: fp32, fp16 or bf16"}};

inline const std::vector<std::string> samples{
    "key_size=128 dtype=bf16", "key_size=20 value_size=96 dtype=fp16", "key_size=32 dtype=fp32"};

inline void check_heads(Call& call) {
  const int heads = call.size("heads"), key_heads = call.size("key_heads");
  if (key_heads < 1 || heads < 1 || heads % key_heads != 0)
    reject("v has {} heads, which is no multiple of k's {}", heads, key_heads);
}

inline float scale_of(const GatedDeltaInputs& given, const GatedDeltaOptions& its) {
  const std::int64_t size = given.q.shape.empty() ? 1 : given.q.shape.back();
  return its.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(size))));
}

}  // namespace fusejit::delta_op
