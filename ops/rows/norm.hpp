/// The parameters that the norms share.
#pragma once

#include <cmath>

#include "fusejit/ops.hpp"
#include "ops/core/rows.hpp"

namespace fusejit {

inline std::vector<Variable> norm_params(std::vector<Variable> more) {
  more.insert(more.begin(), {{"hidden", "", "the width of a row, from 1 to 1048576", 0, 1 << 20},
                             {"dtype", "", "the type of x: fp32, fp16 or bf16"},
                             {"eps", "1e-6", "added to the mean square"},
                             {"weight", "true", "whether there is a weight"},
                             {"weight_dtype", "dtype", "the weight's type"},
                             {"weight_offset", "0", "added to the weight: 1 for Gemma"}});
  return more;
}

/// `weight_flags` are the op's own parameters that make no difference without a weight.
inline void settle_norm(Spec& spec, std::initializer_list<Name> weight_flags = {}) {
  const float eps = spec.real("eps"), offset = spec.real("weight_offset");
  if (!std::isfinite(eps) || eps < 0) reject("eps is {}; it must be finite and not negative", eps);
  if (!std::isfinite(offset) || (!spec.flag("weight") && offset != 0))
    reject("weight_offset is {}; it must be finite, and 0 without a weight", offset);
  if (spec.flag("weight")) return;
  spec.set("weight_dtype", spec.dtype());
  for (const Name flag : weight_flags) spec.set(flag, false);
}

/// For a norm of x + alpha residual.
inline std::vector<Variable> add_norm_params(std::vector<Variable> more) {
  more.insert(more.begin(), {{"residual_dtype", "dtype", "dtype, or fp32"},
                             {"alpha", "1", "multiplies the residual"}});
  return norm_params(std::move(more));
}

inline void settle_add_norm(Spec& spec, std::initializer_list<Name> weight_flags) {
  settle_norm(spec, weight_flags);
  if (const DType its = spec.dtype("residual_dtype"); its != spec.dtype() && its != DType::fp32)
    reject("the residual is {}; it must be fp32 or x's type, {}", name_of(its),
           name_of(spec.dtype()));
  if (!std::isfinite(spec.real("alpha")))
    reject("alpha is {}; it must be finite", spec.real("alpha"));
}

inline const Variable rounding_param{"round_before_weight", "false",
                                     "round to dtype before weighting, as Llama does"};

}  // namespace fusejit
