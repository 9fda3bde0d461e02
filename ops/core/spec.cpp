#include "ops/core/spec.hpp"

#include "support/overloaded.hpp"

namespace fusejit {
namespace {

std::int64_t bits_of_value(const Value& value) {
  return std::visit(Overloaded{[](const std::string& name) -> std::int64_t {
                                 return std::ranges::find(activation_names, name) -
                                        activation_names;
                               },
                               [](std::int64_t size) { return size; },
                               [](auto other) -> std::int64_t { return Spec::bits_of(other); }},
                    variant_of(value));
}

}  // namespace

void check_storage_type(std::string_view name, DType dtype) {
  if (dtype > DType::bf16) reject("{} is {}; it must be fp32, fp16 or bf16", name, name_of(dtype));
}

void reject_size(const Variable& variable, std::int64_t size, int least) {
  least = std::max(least, variable.least);
  if (least == 0 && size > 0)
    reject("{} is {}; it must be at most {}", variable.name, size, variable.most);
  reject("{} is {}; it must be {} to {}", variable.name, size, least, variable.most);
}

Spec::Spec(const Op& op, const Params& given) : Spec(op) {
  const Signature& signature = op.signature;
  for (std::size_t i = 0; i < signature.params; ++i) {
    const Variable& param = signature.variables[i];
    const auto found = std::ranges::find(given, param.name, &Param::name);
    if (found == given.end() && param.fallback.empty())
      reject("{} needs the parameter {}: {}", op.name, param.name, param.help);
    const std::int64_t value = found != given.end() ? bits_of_value(found->value)
                               : param.follows >= 0 ? values_[param.follows]
                                                    : bits_of_value(param.parse(param.fallback));
    assign(i, bits_of(value));
    const bool is_option = std::ranges::count(signature.options, i) > 0;
    within(op.name, [&] {
      if (param.type == Variable::Type::dtype && !is_option)
        check_storage_type(param.name, static_cast<DType>(value));
      const int least = is_option ? param.least : std::max(param.least, 1);
      if (param.type == Variable::Type::integer && (value < least || value > param.most))
        reject_size(param, value, least);
    });
  }
  *this = settled();
}

Spec Spec::settled() const {
  Spec copy = *this;
  if (op_->settle) within(op_->name, [&] { op_->settle(copy); });
  return copy;
}

Params Spec::params() const {
  using enum Variable::Type;
  Params all;
  for (std::size_t i = 0; i < op_->signature.params; ++i) {
    const Variable& param = op_->signature.variables[i];
    Value value = values_[i];
    if (param.type == boolean) value = values_[i] != 0;
    if (param.type == real) value = std::bit_cast<float>(values_[i]);
    if (param.type == dtype) value = static_cast<DType>(values_[i]);
    if (param.type == activation) value = std::string(activation_names[values_[i]]);
    all.push_back({param.name, std::move(value)});
  }
  return all;
}

std::vector<Spec::Variant> Spec::variants(Arch arch) const {
  std::vector<Variant> all;
  for (const OpKernel* kernel : op_->kernels) {
    if (!kernel->runs_on(arch) || (kernel->is_used && !kernel->is_used(*this, arch))) continue;
    for (int index = 0; index < kernel->variants; ++index) all.push_back({kernel, index});
  }
  return all;
}

Program Spec::plan(Variant variant, Arch arch) const {
  Program program = variant.kernel->plan(*this, variant.index, arch);
  program.arch_specific = variant.kernel->only_on != 0;
  return program;
}

}  // namespace fusejit
