#include "fusion/node.hpp"

#include <algorithm>
#include <bit>

#include "support/error.hpp"
#include "support/value.hpp"

namespace fusejit::fusion {
namespace {

using Role = Primitive::Role;
using Typing = Primitive::Typing;

void expect(bool holds, const Node& node, std::string_view what) {
  if (!holds) reject("{} needs {}", node.primitive->name, what);
}

std::int64_t width_of(const Node& node) {
  const auto [groups, first, second] = node.attributes;
  if (node.is(Role::input) || node.is(Role::columns)) return node.width;
  if (node.operands.empty()) return 1;
  if (node.is(Role::product)) {
    const Node &x = *node.operands[0], &matrix = *node.operands[1];
    expect(matrix.is(Role::input) && matrix.operands.empty() && matrix.dtype <= DType::bf16, node,
           "a weight that is an argument, in fp32, fp16 or bf16");
    expect(matrix.width % x.width == 0, node, "a weight whose rows are as wide as x");
    return matrix.width / x.width;
  }
  std::int64_t widest = 1, total = 0;
  for (const NodePtr& each : node.operands) {
    widest = std::max(widest, each->width);
    total += each->width;
  }
  for (const NodePtr& each : node.operands) {
    if (node.is(Role::elementwise))
      expect(each->width == 1 || each->width == widest, node, "operands of one width");
    else
      expect(groups > 0 && each->width % groups == 0, node, "groups that divide its operands");
  }
  if (node.is(Role::elementwise)) return widest;
  const std::int64_t group = node.operands[0]->width / groups;
  switch (node.primitive->role) {
    case Role::slice:
      expect(second > 0 && first + second <= group, node, "columns within its operand");
      return groups * second;
    case Role::transpose:
      expect(first > 0 && second > 0 && group % (first * second) == 0, node, "sizes that divide");
      return total;
    case Role::repeat:
      return total * first;
    case Role::gather:
      return node.operands[1]->width;
    case Role::reduction:
      return groups;
    default:
      return total;
  }
}

/// What its operands make it. An input, a constant and a cast say for themselves.
Kind kind_from_operands(const Node& node) {
  const auto kind = [&](std::size_t i) { return node.operands[i]->kind(); };
  if (node.is(Role::input) && !node.operands.empty())
    expect(kind(0) == Kind::integer && node.operands[0]->width == 1, node, "one integer for a row");
  if (node.is(Role::input) || node.is(Role::constant) || node.is("cast")) return node.kind();
  if (node.operands.empty()) return node.is(Role::number) ? Kind::real : Kind::integer;
  if (node.is(Role::gather)) {
    expect(kind(1) == Kind::integer, node, "integer indices");
    return kind(0);
  }
  const std::size_t first = node.is("where") ? 1 : 0;
  expect(first == 0 || kind(0) == Kind::boolean, node, "a bool condition");
  for (std::size_t i = first; i < node.operands.size(); ++i)
    expect(kind(i) == kind(first), node, "operands of one kind");
  const Typing typing = node.primitive->typing;
  expect(typing != Typing::real || kind(0) == Kind::real, node, "floats");
  expect(typing != Typing::bits || kind(0) != Kind::real, node, "integers or bools");
  expect(typing != Typing::arithmetic || kind(0) != Kind::boolean, node, "numbers");
  return typing == Typing::comparison ? Kind::boolean : kind(first);
}

}  // namespace

Kind kind_of(DType dtype) {
  if (dtype == DType::boolean) return Kind::boolean;
  return dtype >= DType::int8 ? Kind::integer : Kind::real;
}

DType widest(Kind kind) {
  return kind == Kind::real ? DType::fp32 : kind == Kind::integer ? DType::int64 : DType::boolean;
}

std::optional<double> Node::constant() const {
  if (!is(Role::constant)) return std::nullopt;
  if (kind() != Kind::real) return static_cast<double>(attributes[0]);
  return std::bit_cast<float>(static_cast<std::uint32_t>(attributes[0]));
}

NodePtr make_node(Node node) {
  const Primitive& its = *node.primitive;
  const auto count = std::ssize(node.operands);
  expect(node.is(Role::input) ? count <= 1
         : its.operands < 0   ? count > 0
                              : count == its.operands,
         node, "another number of operands");
  if (node.dtype == DType::fp64 || node.dtype == DType::uint64 || node.dtype > DType::boolean)
    reject("fused functions compute in fp32 and int64, and so do not take {}", name_of(node.dtype));
  for (const std::int64_t value : node.attributes)
    expect(node.is(Role::constant) || (value >= 0 && value <= max_width), node, "sizes in range");
  if (its.attributes == "activation")
    expect(node.attributes[0] < std::ssize(activation_names), node, "a known activation");
  node.width = width_of(node);
  if (node.width < 1 || node.width > max_width)
    reject("a row has {} columns; it must have 1 to {}", node.width, max_width);
  if (const Kind kind = kind_from_operands(node); kind != node.kind()) node.dtype = widest(kind);
  node.is_quick &= !its.quick_code.empty();

  if (its.commutes && node.operands[1]->hash < node.operands[0]->hash)
    std::swap(node.operands[0], node.operands[1]);
  node.hash = node.depth = 0;
  const auto mix = [&](auto value) {
    node.hash = std::rotl((node.hash ^ static_cast<std::uint64_t>(value)) * 0x9E3779B97F4A7C15, 29);
  };
  std::ranges::for_each(its.name, mix);
  std::ranges::for_each(node.attributes, mix);
  mix(node.width << 8 | static_cast<int>(node.dtype) << 1 | static_cast<int>(node.is_quick));
  for (const NodePtr& each : node.operands) {
    mix(each->hash);
    node.depth = std::max(node.depth, each->depth + 1);
  }
  if (node.depth > max_nodes / 2)
    reject("the function has a chain of over {} operations, which is the limit", max_nodes / 2);
  return std::make_shared<const Node>(std::move(node));
}

Expr input(const InputRow& row) {
  Node node{
      &primitive("input"), {}, {row.place, row.is_broadcast, row.wraps}, row.dtype, row.width};
  if (row.index) node.operands.push_back(row.index->node());
  return flat(make_node(std::move(node)));
}

Expr number(int place) {
  return {make_node({&primitive("number"), {}, {place}}), {}, Expr::Strength::number};
}

}  // namespace fusejit::fusion
