#include "ops/core/op.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/core/operand.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {

extern const Op rms_norm_op, rms_norm_backward_op, fused_add_rms_norm_op,
    fused_add_rms_norm_backward_op, rms_norm_split_rope_op, act_and_mul_op, act_and_mul_backward_op,
    causal_conv1d_op, causal_conv1d_backward_op, causal_conv1d_update_op, selective_scan_op,
    selective_scan_backward_op, selective_state_update_op, linear_op, linear_allreduce_op;

std::span<const Op* const> all_ops() {
  static constexpr std::array table{&rms_norm_op,
                                    &rms_norm_backward_op,
                                    &fused_add_rms_norm_op,
                                    &fused_add_rms_norm_backward_op,
                                    &rms_norm_split_rope_op,
                                    &act_and_mul_op,
                                    &act_and_mul_backward_op,
                                    &causal_conv1d_op,
                                    &causal_conv1d_backward_op,
                                    &causal_conv1d_update_op,
                                    &selective_scan_op,
                                    &selective_scan_backward_op,
                                    &selective_state_update_op,
                                    &linear_op,
                                    &linear_allreduce_op};
  return table;
}

const Op& find_op(std::string_view name) {
  std::vector<std::string> names;
  for (const Op* op : all_ops()) {
    if (op->name == name) return *op;
    names.emplace_back(op->name);
  }
  reject_unknown("op", name, names);
}

Value OpParam::parse(std::string_view text) const {
  text = trim(text);
  switch (type) {
    case Type::integer: {
      // Spreadfloats and some JSON writers turn 4096 into 4096.0.
      const auto number = parse_number<double>(text);
      if (!number || std::trunc(*number) != *number || std::abs(*number) > 0x1p53) {
        reject("'{}' is not a whole number", text);
      }
      return static_cast<std::int64_t>(*number);
    }
    case Type::real: {
      const auto number = parse_number<float>(text);
      if (!number) reject("'{}' is not a number that fp32 can hold, such as 0.5 or 1e-5", text);
      return *number;
    }
    case Type::boolean:
      return parse_bool(text);
    case Type::choice:
      // Messages show it in quotes, and get pasted back.
      if (text.size() > 1 && text.front() == '"' && text.back() == '"')
        text = text.substr(1, text.size() - 2);
      return std::string(choices[index_of_choice(name, lower(text), choices)]);
    case Type::dtype:
      break;
  }
  return parse_dtype(text);
}

const OpParam& Op::param(std::string_view name) const {
  std::vector<std::string> names;
  for (const OpParam& param : params) {
    if (param.name == name) return param;
    names.emplace_back(param.name);
  }
  reject_unknown(formatted("{} parameter", this->name), name, names);
}

std::int64_t get_size(const char* op, const Params& params, const char* name) {
  const auto size = get<std::int64_t>(params, name);
  if (size < 1) reject("{}: {} is {}; it must be at least 1", op, name, size);
  return size;
}

DType get_storage_type(const char* op, const Params& params, const char* name) {
  const auto dtype = get<DType>(params, name);
  check_storage_type(op, name, dtype);
  return dtype;
}

std::size_t index_of_choice(std::string_view what, std::string_view given,
                            std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, given);
  if (found == choices.end()) reject_unknown(what, given, {choices.begin(), choices.end()});
  return static_cast<std::size_t>(found - choices.begin());
}

Params Op::complete(const std::map<std::string, Value>& given) const {
  Params all;
  for (const OpParam& param : params) {
    const std::string key(param.name);
    const auto earlier = std::ranges::find(all, param.fallback, &Param::name);
    if (const auto value = given.find(key); value != given.end()) {
      all.push_back({key, value->second});
    } else if (param.fallback.empty()) {
      reject("{} needs the parameter {}: {}", name, param.name, param.help);
    } else {
      all.push_back({key, earlier != all.end() ? earlier->value : param.parse(param.fallback)});
    }
  }
  return all;
}

}  // namespace fusejit
