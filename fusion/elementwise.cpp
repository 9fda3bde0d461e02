// Constants, casts and elementwise operations, with PyTorch's rules for types.
#include <algorithm>
#include <bit>
#include <cmath>

#include "fusion/node.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::fusion {
namespace {

using Strength = Expr::Strength;

bool is_fp8(DType dtype) { return dtype == DType::fp8_e4m3 || dtype == DType::fp8_e5m2; }

DType promoted(DType a, DType b) {
  if (a == b) return a;
  if (is_fp8(a) || is_fp8(b))
    reject("{} and {} have no common type; cast the fp8 one first", name_of(a), name_of(b));
  if (kind_of(a) != kind_of(b)) return kind_of(a) > kind_of(b) ? a : b;
  if (kind_of(a) == Kind::real) return DType::fp32;
  if (std::max(a, b) > DType::uint8) return DType::int64;
  return std::max(a, b) == DType::uint8 ? std::max(std::min(a, b), DType::int16) : std::max(a, b);
}

Dims broadcast_shape(std::span<const Expr> operands) {
  Dims shape;
  for (const Expr& each : operands) {
    if (each.shape().size() > shape.size()) shape = each.shape();
  }
  for (const Expr& each : operands) {
    for (std::size_t dim = shape.size() - each.shape().size(); const auto size : each.shape()) {
      if (shape[dim] != 1 && size != 1 && size != shape[dim])
        reject("sizes {} and {} do not broadcast", shape[dim], size);
      shape[dim] = std::max(shape[dim], size);
      ++dim;
    }
  }
  return shape;
}

/// As a value of that kind, without rounding to any narrower type.
Expr as_kind(const Expr& x, Kind kind) {
  return kind_of(x.dtype()) == kind ? x : cast(x, widest(kind));
}

/// Whether it is a constant that both fp16 and bf16 hold.
bool fits_16_bits(const Expr& x) {
  int exponent = 0;
  const double digits = 256 * std::frexp(x.node()->constant().value_or(NAN), &exponent);
  return digits == std::trunc(digits) && (std::isinf(digits) || std::abs(exponent) < 14);
}

Expr integer_power(const Expr& base, std::int64_t exponent) {
  if (exponent <= 1) return exponent == 1 ? base : where(true, cast(1, base.dtype()), base);
  const Expr even = square(integer_power(base, exponent / 2));
  return exponent % 2 == 0 ? even : even * base;
}

/// Integers are their own floor, and so on.
Expr unary(std::string_view name, const Expr& x) {
  const Primitive& its = primitive(name);
  const bool rounds = its.is_step && its.typing == Primitive::Typing::real;
  return rounds && kind_of(x.dtype()) != Kind::real ? x : apply(name, {x});
}

}  // namespace

Expr::Expr(NodePtr node, const Dims& shape, Strength strength)
    : node_(std::move(node)), shape_(shape), strength_(strength) {}

Expr::Expr(DType dtype, std::int64_t integer, double real) : strength_(Strength::number) {
  const float single = std::isnan(real) ? NAN : static_cast<float>(real);
  if (dtype == DType::fp32) integer = std::bit_cast<std::uint32_t>(single);
  node_ = make_node({&primitive("constant"), {}, {integer}, dtype});
}

DType Expr::dtype() const { return node_->dtype; }
std::int64_t Expr::width() const { return node_->width; }

Expr flat(const NodePtr& node) { return {node, {node->width}}; }

Expr columns(std::int64_t width) {
  return flat(make_node({&primitive("columns"), {}, {}, DType::int64, width}));
}

DType promoted(std::span<const Expr> operands) {
  std::array<std::optional<DType>, 3> by_strength;
  for (const Expr& each : operands) {
    auto& its = by_strength.at(static_cast<std::size_t>(each.strength()));
    its = promoted(its.value_or(each.dtype()), each.dtype());
  }
  std::optional<DType> result;
  for (const auto& stronger : by_strength) {
    if (stronger && (!result || kind_of(*stronger) >= kind_of(*result))) result = stronger;
  }
  return result.value_or(DType::fp32);
}

Expr cast(const Expr& x, DType dtype) {
  const Strength strength = std::max(x.strength(), Strength::no_dimensions);
  const std::optional<double> constant = x.node()->constant();
  if (constant && dtype == DType::fp32) return {Expr(*constant).node(), x.shape(), strength};
  return {make_node({&primitive("cast"), {x.node()}, {}, dtype}), x.shape(), strength};
}

Expr retyped(const Expr& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (kind_of(dtype) != Kind::real) return cast(x, dtype);
  // A slice of the whole row leaves nothing behind in a Graph.
  const Node whole{&primitive("slice"), {as_kind(x, Kind::real).node()}, {1, 0, x.width()}, dtype};
  return {make_node(whole), x.shape(), std::max(x.strength(), Strength::no_dimensions)};
}

Expr apply(std::string_view name, std::vector<Expr> operands, const Attributes& attributes) {
  using enum Primitive::Typing;
  const Primitive& its = primitive(name);
  const auto values = std::span(operands).subspan(name == "where" ? 1 : 0);
  DType dtype = promoted(values);
  if (its.typing == real && kind_of(dtype) != Kind::real) dtype = DType::fp32;
  const bool counts = its.typing == arithmetic || name.starts_with("shift");
  const Kind kind = std::max(kind_of(dtype), counts ? Kind::integer : Kind::boolean);
  const Dims shape = broadcast_shape(operands);
  const Strength strength = std::ranges::max(operands, {}, &Expr::strength).strength();
  // PyTorch compares a tensor with a number that it has rounded to the tensor's type. If that can
  // change the number, it must change the tensor's equal elements too.
  const auto is_weak = [&](const Expr& it) { return it.strength() < strength; };
  const auto may_change = [&](const Expr& it) { return is_weak(it) && !fits_16_bits(it); };
  const bool rounds_all =
      (dtype == DType::fp16 || dtype == DType::bf16) && std::ranges::any_of(values, may_change);
  for (Expr& each : values) {
    const bool rounds = its.typing == comparison && (is_weak(each) || rounds_all);
    each = rounds ? cast(each, dtype) : as_kind(each, kind);
  }
  Node node{&its, {}, attributes, dtype};
  for (const Expr& each : operands)
    node.operands.push_back(each.width() == 1 ? each.node() : expand(each, shape).node());
  const Expr result(make_node(std::move(node)), shape, strength);
  const bool may_wrap = kind == Kind::integer && dtype != DType::int64 && its.typing != comparison;
  return may_wrap ? Expr(cast(result, dtype).node(), shape, strength) : result;
}

Expr detach(const Expr& x) { return apply("detach", {x}); }
Expr operator+(const Expr& a, const Expr& b) { return apply("add", {a, b}); }
Expr operator-(const Expr& a, const Expr& b) { return apply("subtract", {a, b}); }
Expr operator*(const Expr& a, const Expr& b) { return apply("multiply", {a, b}); }
Expr operator-(const Expr& x) { return apply("negate", {x}); }
Expr operator<(const Expr& a, const Expr& b) { return apply("less", {a, b}); }
Expr operator<=(const Expr& a, const Expr& b) { return apply("less_equal", {a, b}); }
Expr operator>(const Expr& a, const Expr& b) { return b < a; }
Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
Expr operator==(const Expr& a, const Expr& b) { return apply("equal", {a, b}); }
Expr operator!=(const Expr& a, const Expr& b) { return apply("unequal", {a, b}); }
Expr operator&(const Expr& a, const Expr& b) { return apply("and", {a, b}); }
Expr operator|(const Expr& a, const Expr& b) { return apply("or", {a, b}); }
Expr operator^(const Expr& a, const Expr& b) { return apply("xor", {a, b}); }
Expr operator!(const Expr& x) { return x == false; }  // NOLINT(readability-simplify-boolean-expr)
Expr maximum(const Expr& a, const Expr& b) { return apply("maximum", {a, b}); }
Expr minimum(const Expr& a, const Expr& b) { return apply("minimum", {a, b}); }

#define FUSEJIT_DEFINE(name) \
  Expr name(const Expr& x) { return unary(#name, x); }
FUSEJIT_UNARY_FUNCTIONS(FUSEJIT_DEFINE)
#undef FUSEJIT_DEFINE

Expr operator/(const Expr& a, const Expr& b) {
  // As PyTorch does on a GPU.
  const std::optional<double> constant = b.node()->constant();
  if (constant && b.strength() == Strength::number &&
      std::isnormal(static_cast<float>(1 / *constant)))
    return a * (1 / *constant);
  const bool is_real = kind_of(promoted(std::array{a, b})) == Kind::real;
  return is_real ? apply("divide", {a, b}) : apply("divide", {cast(a, DType::fp32), b});
}

Expr activate(const Expr& x, Activation activation) {
  if (activation == Activation::none) return x;
  if (activation == Activation::relu && kind_of(x.dtype()) != Kind::real) return maximum(x, 0);
  return apply("activate", {x}, {static_cast<std::int64_t>(activation)});
}

Expr where(const Expr& condition, const Expr& a, const Expr& b) {
  return apply("where", {condition, a, b});
}

Expr clamp(const Expr& x, const std::optional<Expr>& least, const std::optional<Expr>& most) {
  const Expr raised = least ? apply("at_least", {x, *least}) : x;
  return most ? apply("at_most", {raised, *most}) : raised;
}

Expr pow(const Expr& base, const Expr& exponent) {
  const DType dtype = promoted(std::array{base, exponent});
  const double power = exponent.node()->constant().value_or(NAN);
  if (kind_of(dtype) != Kind::real) {
    const bool is_in_range = power >= 0 && power <= 64;
    if (!is_in_range) reject("an integer's exponent must be a constant, 0 to 64");
    return integer_power(cast(base, dtype), static_cast<std::int64_t>(power));
  }
  const Expr x = retyped(base, dtype);
  if (power == 0.5) return sqrt(x);
  if (power == -0.5) return rsqrt(x);
  if (power == -1 || power == -2) return 1 / pow(x, -power);
  if (power >= 1 && power <= 4 && power == std::trunc(power))
    return integer_power(x, static_cast<std::int64_t>(power));
  return apply("pow", {base, exponent});
}

Expr remainder(const Expr& a, const Expr& b) {
  const Expr rest = apply("fmod", {a, b});
  return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest);
}

Expr floor_divide(const Expr& a, const Expr& b) {
  const Expr rest = apply("fmod", {a, b}), exact = round(apply("divide", {a - rest, b}));
  const Expr quotient = where((rest != 0) & ((rest < 0) != (b < 0)), exact - 1, exact);
  return detach(where(b == 0, apply("divide", {a, b}), quotient));
}

}  // namespace fusejit::fusion
