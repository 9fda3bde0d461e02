#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

Params joined(Params first, const Params& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

NormSpec NormSpec::from(const char* op, const Params& params) {
  const std::int64_t hidden = get_size(op, params, "hidden");
  const DType dtype = get_storage_type(op, params, "dtype");
  std::optional<DType> weight = get_storage_type(op, params, "weight_dtype");
  if (!get<bool>(params, "weight")) weight.reset();
  return {
      op, hidden, dtype, weight, get<float>(params, "eps"), get<float>(params, "weight_offset")};
}

Params NormSpec::params(const Params& more) const {
  return joined({{"hidden", hidden},
                 {"dtype", dtype},
                 {"eps", float{eps}},
                 {"weight", weight},
                 {"weight_dtype", weight_dtype},
                 {"weight_offset", float{weight_offset}}},
                more);
}

AddNormSpec AddNormSpec::from(const char* op, const Params& params) {
  return {op, NormSpec::from(op, params), get<DType>(params, "residual_dtype"),
          get<float>(params, "alpha")};
}

Params AddNormSpec::add_params(const Params& more) const {
  return params(joined({{"residual_dtype", residual_dtype}, {"alpha", float{alpha}}}, more));
}

}  // namespace fusejit
