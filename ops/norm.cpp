#include "ops/norm.hpp"

namespace fusejit {

NormSpec NormSpec::from(const char* op, const Params& params) {
  const auto hidden = get<std::int64_t>(params, "hidden");
  if (hidden < 1) reject("{}: hidden is {}; it must be at least 1", op, hidden);
  for (const char* type : {"dtype", "weight_dtype"})
    check_storage_type(op, type, get<DType>(params, type));
  std::optional<DType> weight;
  if (get<bool>(params, "weight")) weight = get<DType>(params, "weight_dtype");
  return {op,
          hidden,
          get<DType>(params, "dtype"),
          weight,
          get<float>(params, "eps"),
          get<float>(params, "weight_offset")};
}

Params NormSpec::params(Param last) const {
  return {{"hidden", hidden},
          {"dtype", dtype},
          {"eps", float{eps}},
          {"weight", weight},
          {"weight_dtype", weight_dtype},
          {"weight_offset", float{weight_offset}},
          std::move(last)};
}

std::vector<Program> both_alignments(NormSpec spec, Program (*plan)(const NormSpec&, Arch),
                                     Arch arch) {
  std::vector<Program> programs;
  for (const bool aligned : {true, false}) {
    spec.aligned = aligned;
    programs.push_back(plan(spec, arch));
  }
  return programs;
}

}  // namespace fusejit
