/// What the norms' host sides share: their Spec, and the parameters that name it.
#pragma once

#include <array>
#include <cmath>
#include <optional>

#include "fusejit/ops.hpp"
#include "ops/launch.hpp"
#include "ops/op.hpp"
#include "ops/rows.hpp"

namespace fusejit {

/// All that a norm's kernel bakes in.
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

  /// From, and to, the parameters of norm_parameters() but the last.
  static NormSpec from(const char* op, const Params& params);
  Params params(Param last) const;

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

constexpr std::array<OpParam, 7> norm_parameters(OpParam last) {
  using enum OpParam::Type;
  return {{{"hidden", integer, "", "the width of a row, from 1 to 1048576"},
           {"dtype", dtype, "", "the type of x: fp32, fp16 or bf16"},
           {"eps", real, "1e-6", "added to the mean square"},
           {"weight", boolean, "true", "whether there is a weight"},
           {"weight_dtype", dtype, "dtype", "the weight's type"},
           {"weight_offset", real, "0", "added to the weight: 1 for Gemma"},
           last}};
}

/// The kernels for aligned rows and for any others.
std::vector<Program> both_alignments(NormSpec spec, Program (*plan)(const NormSpec&, Arch),
                                     Arch arch);

}  // namespace fusejit
