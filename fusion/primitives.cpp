// Every primitive: its name, its types, its CUDA and its derivative. The derivatives give PyTorch's
// values at ties, bounds and poles.
#include <algorithm>
#include <numbers>

#include "fusion/node.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::fusion {
namespace {
namespace rules {

using enum Primitive::Role;
using enum Primitive::Typing;
using Derivative = Expr (*)(const Reverse&);

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define FUSEJIT_D(formula)                                        \
  [](const Reverse& its) -> Expr {                                \
    [[maybe_unused]] const auto& [node, y, dy, a, b, c, i] = its; \
    return formula;                                               \
  }

constexpr Primitive row(std::string_view name, int operands, Primitive::Typing typing,
                        std::string_view code, Derivative derivative = nullptr,
                        std::string_view quick_code = {}) {
  return {name, elementwise, operands, typing, code, derivative, quick_code};
}

constexpr Primitive commuting(Primitive its) { return its.commutes = true, its; }
constexpr Primitive step(Primitive its) { return its.is_step = true, its; }
constexpr Primitive with(std::string_view names, Primitive its) {
  return its.attributes = names, its;
}

/// A value for each group, over all the columns of `like`.
Expr spread(const Expr& x, const Expr& like) {
  return restructure("repeat", {x}, {x.width(), like.width() / x.width()});
}

Expr by_group(const Expr& x, std::int64_t groups) { return reshape(x, {groups, -1}); }

Expr of_slice(const Reverse& its) {
  const auto [groups, begin, count] = its.node.attributes;
  const std::int64_t after = its.a.width() / groups - begin - count;
  std::vector<Expr> parts{by_group(its.dy, groups)};
  if (begin > 0) parts.insert(parts.begin(), expand(0.0f, {groups, begin}));
  if (after > 0) parts.push_back(expand(0.0f, {groups, after}));
  return fusion::cat(parts);
}

Expr of_cat(const Reverse& its) {
  const std::int64_t groups = its.node.groups();
  std::int64_t begin = 0;
  for (std::size_t i = 0; i < its.operand; ++i) begin += its.node.operands[i]->width / groups;
  return restructure("slice", {its.dy},
                     {groups, begin, its.node.operands[its.operand]->width / groups});
}

Expr of_gather(const Reverse& its) {
  const std::int64_t groups = its.node.groups();
  const Expr is_picked =
      reshape(its.b, {groups, 1, -1}) == reshape(fusion::columns(its.a.width() / groups), {-1, 1});
  return sum(where(is_picked, reshape(its.dy, {groups, 1, -1}), 0.0f));
}

Expr of_maximum_over_row(const Reverse& its) {
  const Expr x = by_group(its.a, its.y.width()), dy = by_group(its.dy, its.y.width());
  if (its.node.attributes[1] != 0)
    return where(fusion::columns(x.shape().back()) == argmax(x), dy, 0.0f);
  const Expr is_maximum = cast(x == by_group(its.y, its.y.width()), DType::fp32);
  return dy / sum(is_maximum) * is_maximum;
}

Expr of_power(const Reverse& its) {
  const auto& [node, y, dy, a, b, c, i] = its;
  if (i == 0) return where(b == 0, 0.0f, dy * (b * pow(a, b - 1)));
  return dy * where((a == 0) & (b >= 0), 0.0f, y * log(a));
}

Expr of_activation(const Reverse& its) {
  if (its.node.attributes[0] == static_cast<int>(Activation::relu))
    return where(its.a <= 0, 0.0f, its.dy);
  return its.dy * apply("slope", {its.a}, its.node.attributes);
}

Expr of_product(const Reverse& /*its*/) {
  reject("a fused product has no backward pass; to train, call linear between two functions");
}

constexpr float erf_slope = 2 * std::numbers::inv_sqrtpi_v<float>;

// clang-format off
constexpr Primitive table[]{
  with("place broadcast wraps", {"input", Primitive::Role::input, 0, other}),
  with("place", {"number", Primitive::Role::number, 0, other}),
  {"constant", constant, 0, other},
  {"columns", Primitive::Role::columns, 0, other},

  row("cast", 1, other, "", FUSEJIT_D(dy)),
  row("detach", 1, other, "{0}"),
  row("where", 3, other, "{0} ? {1} : {2}", FUSEJIT_D(i == 1 ? where(a, dy, 0.0f) : where(a, 0.0f, dy))),

  commuting(row("add", 2, arithmetic, "{0} + {1}", FUSEJIT_D(dy))),
  row("subtract", 2, arithmetic, "{0} - {1}", FUSEJIT_D(i == 0 ? dy : -dy)),
  commuting(row("multiply", 2, arithmetic, "{0} * {1}", FUSEJIT_D(dy * (i == 0 ? b : a)))),
  commuting(row("fma", 3, real, "fmaf({0}, {1}, {2})", FUSEJIT_D(i == 2 ? dy : dy * (i == 0 ? b : a)))),
  row("divide", 2, arithmetic, "{0} / {1}", FUSEJIT_D(i == 0 ? dy / b : -dy * (y / b)), "quick_divide({0}, {1})"),
  step(row("fmod", 2, arithmetic, "modulo({0}, {1})", FUSEJIT_D(i == 0 ? dy : -dy * trunc(a / b)))),
  row("negate", 1, arithmetic, "- {0}", FUSEJIT_D(-dy)),
  row("square", 1, arithmetic, "{0} * {0}", FUSEJIT_D(dy * 2 * a)),
  row("abs", 1, arithmetic, "magnitude({0})", FUSEJIT_D(dy * sign(a))),
  step(row("sign", 1, arithmetic, "sign_of({0})", FUSEJIT_D(0.0f))),

  commuting(row("maximum", 2, arithmetic, "greater_of({0}, {1})",
                FUSEJIT_D(where(a == b, dy * 0.5f, where(i == 0 ? a < b : b < a, 0.0f, dy))))),
  commuting(row("minimum", 2, arithmetic, "lesser_of({0}, {1})",
                FUSEJIT_D(where(a == b, dy * 0.5f, where(i == 0 ? a > b : b > a, 0.0f, dy))))),
  row("at_least", 2, arithmetic, "greater_of({0}, {1})", FUSEJIT_D(where(i == 0 ? a >= b : a < b, dy, 0.0f))),
  row("at_most", 2, arithmetic, "lesser_of({0}, {1})", FUSEJIT_D(where(i == 0 ? a <= b : a > b, dy, 0.0f))),

  row("pow", 2, real, "powf({0}, {1})", of_power),
  row("sqrt", 1, real, "sqrtf({0})", FUSEJIT_D(dy / (2 * y))),
  row("rsqrt", 1, real, "__frsqrt_rn({0})", FUSEJIT_D(-0.5f * dy * (square(y) * y)), "rsqrtf({0})"),
  row("exp", 1, real, "expf({0})", FUSEJIT_D(dy * y), "quick_exp({0})"),
  row("expm1", 1, real, "expm1f({0})", FUSEJIT_D(dy * (y + 1))),
  row("log", 1, real, "logf({0})", FUSEJIT_D(dy / a)),
  row("log1p", 1, real, "log1pf({0})", FUSEJIT_D(dy / (a + 1))),
  row("sin", 1, real, "sinf({0})", FUSEJIT_D(dy * cos(a))),
  row("cos", 1, real, "cosf({0})", FUSEJIT_D(-dy * sin(a))),
  row("tan", 1, real, "tanf({0})", FUSEJIT_D(dy * (1 + square(y)))),
  row("asin", 1, real, "asinf({0})", FUSEJIT_D(dy * rsqrt(1 - square(a)))),
  row("acos", 1, real, "acosf({0})", FUSEJIT_D(-dy * rsqrt(1 - square(a)))),
  row("atan", 1, real, "atanf({0})", FUSEJIT_D(dy / (1 + square(a)))),
  row("sinh", 1, real, "sinhf({0})", FUSEJIT_D(dy * cosh(a))),
  row("cosh", 1, real, "coshf({0})", FUSEJIT_D(dy * sinh(a))),
  row("asinh", 1, real, "asinhf({0})", FUSEJIT_D(dy * rsqrt(square(a) + 1))),
  row("acosh", 1, real, "acoshf({0})", FUSEJIT_D(dy * rsqrt(square(a) - 1))),
  row("atanh", 1, real, "atanhf({0})", FUSEJIT_D(dy / (1 - square(a)))),
  row("tanh", 1, real, "tanhf({0})", FUSEJIT_D(dy * (1 - square(y)))),
  row("erf", 1, real, "erff({0})", FUSEJIT_D(dy * erf_slope * exp(-square(a)))),
  row("erfc", 1, real, "erfcf({0})", FUSEJIT_D(dy * -erf_slope * exp(-square(a)))),
  row("sigmoid", 1, real, "logistic<fp32>({0})", FUSEJIT_D(dy * (1 - y) * y), "logistic<bf16>({0})"),
  with("activation", row("activate", 1, real, "{1}::value<Precise>({0})", of_activation, "{1}::value<bf16>({0})")),
  with("activation", row("slope", 1, real, "{1}::slope<Precise>({0})", nullptr, "{1}::slope<bf16>({0})")),
  step(row("floor", 1, real, "floorf({0})", FUSEJIT_D(0.0f))),
  step(row("ceil", 1, real, "ceilf({0})", FUSEJIT_D(0.0f))),
  step(row("round", 1, real, "rintf({0})", FUSEJIT_D(0.0f))),
  step(row("trunc", 1, real, "truncf({0})", FUSEJIT_D(0.0f))),

  step(row("less", 2, comparison, "{0} < {1}")),
  step(row("less_equal", 2, comparison, "{0} <= {1}")),
  step(commuting(row("equal", 2, comparison, "{0} == {1}"))),
  step(commuting(row("unequal", 2, comparison, "{0} != {1}"))),
  commuting(row("and", 2, bits, "{0} & {1}")),
  commuting(row("or", 2, bits, "{0} | {1}")),
  commuting(row("xor", 2, bits, "{0} ^ {1}")),
  row("shift_left", 2, bits, "shifted_left({0}, {1})"),
  row("shift_right", 2, bits, "shifted_right({0}, {1})"),

  with("groups begin count", {"slice", Primitive::Role::slice, 1, other, "", of_slice}),
  with("groups times", {"repeat", repeat, 1, other, "",
                        FUSEJIT_D(sum(reshape(dy, {node.groups(), node.attributes[1], -1}), 1))}),
  with("groups outer inner", {"transpose", Primitive::Role::transpose, 1, other, "",
                              FUSEJIT_D(restructure("transpose", {dy}, {node.groups(), node.attributes[2], node.attributes[1]}))}),
  with("groups", {"cat", Primitive::Role::cat, -1, other, "", of_cat}),
  with("groups", {"gather", Primitive::Role::gather, 2, other, "", of_gather}),

  with("groups", {"sum", reduction, 1, arithmetic, "Sum", FUSEJIT_D(spread(dy, a))}),
  with("groups first", {"amax", reduction, 1, arithmetic, "Maximum", of_maximum_over_row}),
  // The sum of exp(x - amax(x)), found in the same pass as the maximum. That counts as a constant.
  with("groups", {"sum_exp", reduction, 1, real, "SumExp",
                  FUSEJIT_D(spread(dy, a) * exp(a - spread(detach(restructure("amax", {a}, {y.width()})), a)))}),

  {"product", product, 2, real, "", of_product},
};
// clang-format on

#undef FUSEJIT_D

}  // namespace rules
}  // namespace

const Primitive& primitive(std::string_view name) {
  using rules::table;
  const auto* found = std::ranges::find(table, name, &Primitive::name);
  if (found != std::end(table)) return *found;
  std::vector<std::string> names;
  for (const Primitive& each : table) names.emplace_back(each.name);
  reject_unknown("primitive", name, names);
}

}  // namespace fusejit::fusion
