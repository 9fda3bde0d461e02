/// What the norms' host sides share: their Spec, and the parameters that name it.
#pragma once

#include <array>
#include <cmath>
#include <optional>

#include "fusejit/ops.hpp"
#include "ops/core/launch.hpp"
#include "ops/core/op.hpp"
#include "ops/core/rows.hpp"

namespace fusejit {

/// What every norm's kernel bakes in. Each adds its own choices in a subclass, or in the flags.
struct NormSpec {
  /// The one gate that calls and manifests both pass, so that they accept and name the same
  /// kernels.
  NormSpec(const char* op, std::int64_t hidden, DType dtype, std::optional<DType> weight, float eps,
           float weight_offset)
      : hidden(hidden),
        eps(eps),
        weight_offset(weight_offset),
        dtype(dtype),
        weight_dtype(weight.value_or(dtype)),
        weight(weight.has_value()) {
    if (hidden > max_row_width)
      reject("{}: the width is {}; it must be at most {}", op, hidden, max_row_width);
    if (!std::isfinite(eps) || eps < 0)
      reject("{}: eps is {}; it must be finite and not negative", op, eps);
    if (!std::isfinite(weight_offset) || (!weight && weight_offset != 0)) {
      reject("{}: weight_offset is {}; it must be finite, and 0 without a weight", op,
             weight_offset);
    }
  }

  /// From, and to, the parameters that norm_parameters() starts with.
  static NormSpec from(const char* op, const Params& params);
  Params params(const Params& more) const;

  std::int64_t hidden;
  SpecFloat eps;
  SpecFloat weight_offset;
  DType dtype;
  DType weight_dtype;
  bool weight;
  bool round_before_weight = false;
  bool weight_grad = false;
  bool aligned = true;
  std::array<char, 2> unused = {};
};

/// A norm of x + alpha residual.
struct AddNormSpec : NormSpec {
  AddNormSpec(const char* op, const NormSpec& norm, DType residual_dtype, float alpha)
      : NormSpec(norm), alpha(alpha), residual_dtype(residual_dtype) {
    if (residual_dtype != dtype && residual_dtype != DType::fp32) {
      reject("{}: the residual is {}; it must be fp32 or x's type, {}", op, name_of(residual_dtype),
             name_of(dtype));
    }
    if (!std::isfinite(alpha)) reject("{}: alpha is {}; it must be finite", op, alpha);
  }

  static AddNormSpec from(const char* op, const Params& params);
  Params add_params(const Params& more) const;

  SpecFloat alpha;
  DType residual_dtype;
  bool round_sum = false;
  bool adds = true;  ///< False where a plain norm borrows a kernel that can add.
  char padding = 0;
};

template <class... More>
constexpr auto norm_parameters(More... more) {
  using enum OpParam::Type;
  return std::array<OpParam, 6 + sizeof...(More)>{
      {{"hidden", integer, "", "the width of a row, from 1 to 1048576"},
       {"dtype", dtype, "", "the type of x: fp32, fp16 or bf16"},
       {"eps", real, "1e-6", "added to the mean square"},
       {"weight", boolean, "true", "whether there is a weight"},
       {"weight_dtype", dtype, "dtype", "the weight's type"},
       {"weight_offset", real, "0", "added to the weight: 1 for Gemma"},
       more...}};
}

template <class... More>
constexpr auto add_norm_parameters(More... more) {
  using enum OpParam::Type;
  return norm_parameters(OpParam{"residual_dtype", dtype, "dtype", "dtype, or fp32"},
                         OpParam{"alpha", real, "1", "multiplies the residual"}, more...);
}

inline constexpr OpParam round_before_weight_parameter{
    "round_before_weight", OpParam::Type::boolean, "false",
    "round to dtype before weighting, as Llama does"};

}  // namespace fusejit
