#include "fusion/graph.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "support/error.hpp"

namespace fusejit::fusion {
namespace {

using Role = Primitive::Role;

bool is_16_bits(DType dtype) { return dtype == DType::fp16 || dtype == DType::bf16; }

/// The operand that `node` is simply equal to, if any.
NodePtr unchanged_operand(const Node& node) {
  if (node.operands.empty() || node.is(Role::input)) return nullptr;
  const NodePtr& a = node.operands[0];
  const auto [groups, first, second] = node.attributes;
  const bool keeps_columns = a->width == node.width &&
                             (node.is(Role::slice) || node.is(Role::repeat) || node.is(Role::cat));
  if (keeps_columns || (node.is(Role::transpose) && (first == 1 || second == 1))) return a;
  if (node.is("cast") && (node.dtype == a->dtype || node.dtype == widest(a->kind()))) return a;
  if (node.is("detach") && a->is("detach")) return a;
  const double neutral = node.is("add") ? 0 : node.is("multiply") ? 1 : NAN;
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    if (node.operands[i]->constant() == neutral) return node.operands[1 - i];
  }
  return nullptr;
}

/// The value of arithmetic on float constants.
std::optional<float> folded(const Node& node) {
  if (node.kind() != Kind::real || node.operands.empty()) return std::nullopt;
  const auto first = node.operands.front()->constant(), last = node.operands.back()->constant();
  if (!first || !last) return std::nullopt;
  const auto a = static_cast<float>(*first), b = static_cast<float>(*last);
  if (node.is("add")) return a + b;
  if (node.is("subtract")) return a - b;
  if (node.is("multiply")) return a * b;
  if (node.is("negate")) return -a;
  return std::nullopt;
}

/// Makes nodes in their simplest form, and each only once.
class NodePool {
 public:
  NodePtr intern(Node node) {
    const bool moves = node.is(Role::slice) || node.is(Role::repeat) || node.is(Role::transpose);
    if (moves) {
      node.dtype = node.operands[0]->dtype;
    } else if (!node.is(Role::input) && !node.is("cast")) {
      node.dtype = widest(node.kind());
    }
    if (node.is("multiply") && node.operands[0] == node.operands[1]) {
      node.primitive = &primitive("square");
      node.operands.pop_back();
    }
    // Elementwise operations broadcast a lone value themselves.
    const auto is_spread = [](const NodePtr& each) {
      return each->is(Role::repeat) && each->operands[0]->width == 1;
    };
    const auto is_wide = [&](const NodePtr& each) { return each->width > 1 && !is_spread(each); };
    if (node.is(Role::elementwise) && std::ranges::any_of(node.operands, is_wide)) {
      for (NodePtr& each : node.operands)
        each = is_spread(each) ? NodePtr(each->operands[0]) : each;
    }
    NodePtr made = make_node(std::move(node));
    if (NodePtr same = unchanged_operand(*made)) return same;
    if (const auto value = folded(*made)) return intern(*Expr(*value).node());
    for (auto [at, end] = nodes_.equal_range(made->hash); at != end; ++at) {
      const Node& known = *at->second;
      if (known.primitive == made->primitive && known.operands == made->operands &&
          known.attributes == made->attributes && known.dtype == made->dtype &&
          known.width == made->width && known.is_quick == made->is_quick) {
        known.is_settled |= made->is_settled;
        return at->second;
      }
    }
    return nodes_.emplace(made->hash, made)->second;
  }

 private:
  std::unordered_multimap<std::uint64_t, NodePtr> nodes_;
};

/// The nodes whose last bits can show in a result.
std::unordered_set<const Node*> precise_nodes(const Graph& graph) {
  std::unordered_set<const Node*> precise;
  for (const Output& output : graph.outputs) {
    if (output.role != Output::Role::saved && !is_16_bits(output.dtype))
      precise.insert(output.value.get());
  }
  for (const NodePtr& node : std::views::reverse(graph.nodes)) {
    const Node& its = *node;
    const bool shows =
        its.is("cast") ? !is_16_bits(its.dtype) : its.primitive->is_step || precise.contains(&its);
    for (const NodePtr& each : its.operands) {
      if (shows) precise.insert(each.get());
    }
  }
  return precise;
}

}  // namespace

std::vector<NodePtr> needed_by(std::span<const Output> roots,
                               const std::function<bool(const Node&)>& stops_at) {
  std::vector<NodePtr> nodes;
  std::unordered_set<const Node*> seen;
  const auto visit = [&](const auto& self, const NodePtr& node) -> void {
    if (node == nullptr || !seen.insert(node.get()).second) return;
    if (!stops_at || !stops_at(*node)) {
      for (const NodePtr& each : node->operands) self(self, each);
    }
    nodes.push_back(node);
  };
  for (const Output& root : roots) {
    visit(visit, root.value);
    visit(visit, root.index);
  }
  return nodes;
}

Graph::Graph(std::vector<Output> given, const Replacements& replacements)
    : outputs(std::move(given)) {
  if (outputs.empty()) reject("a fused function needs an output");
  replace(replacements);
  if (nodes.size() > max_nodes)
    reject("the graph has {} nodes; the limit is {}", nodes.size(), max_nodes);
  check_outputs();
  renumber();
  settle();
  inputs.resize(input_places.size());
  for (const NodePtr& node : nodes) {
    node->is_settled = true;
    if (!node->is(Role::input)) continue;
    if (inputs.at(node->place())) reject("input {} is described twice", node->place());
    inputs[node->place()] = node;
  }
}

Graph Graph::traced(std::vector<Output> outputs) {
  std::unordered_map<const Node*, NodePtr> made;
  for (const Output& each : outputs) made[each.value.get()];
  for (const NodePtr& node : needed_by(outputs)) {
    Node copy = *node;
    for (NodePtr& each : copy.operands) each = made.at(each.get());
    const Expr value = flat(make_node(std::move(copy)));
    const bool is_output = made.contains(node.get());
    made[node.get()] = (is_output ? cast(value, value.dtype()) : value).node();
  }
  for (Output& each : outputs) {
    each.value = made.at(each.value.get());
    if (each.index) each.index = made.at(each.index.get());
  }
  Graph graph(std::move(outputs));
  if (graph.nodes.size() > max_nodes / 4)
    reject("the function has {} operations; the limit is {}", graph.nodes.size(), max_nodes / 4);
  return graph;
}

bool Graph::has_products() const {
  return std::ranges::any_of(nodes, [](const NodePtr& it) { return it->is(Role::product); });
}

void Graph::rewrite(const std::function<void(const Node& old, Node& copy)>& change) {
  NodePool pool;
  std::unordered_map<const Node*, NodePtr> made;
  const std::vector<NodePtr> old = needed_by(outputs);
  for (const NodePtr& node : old) {
    Node copy = *node;
    for (NodePtr& each : copy.operands) each = made.at(each.get());
    if (change) change(*node, copy);
    made[node.get()] = pool.intern(std::move(copy));
  }
  for (Output& each : outputs) {
    each.value = made.at(each.value.get());
    if (each.index) each.index = made.at(each.index.get());
  }
  nodes = needed_by(outputs);
}

void Graph::replace(const Replacements& replacements) {
  // As outputs for a moment, they become one with any node that equals them.
  const std::size_t count = outputs.size();
  for (const auto& [node, input] : replacements) outputs.push_back({node, node->dtype});
  rewrite({});
  if (replacements.empty()) return;
  std::unordered_map<const Node*, const Node*> inputs_of;
  for (std::size_t i = 0; i < replacements.size(); ++i)
    inputs_of[outputs[count + i].value.get()] = replacements[i].second.get();
  outputs.resize(count);
  rewrite([&](const Node& old, Node& copy) {
    if (inputs_of.contains(&old)) copy = *inputs_of[&old];
  });
}

void Graph::check_outputs() {
  for (Output& its : outputs) {
    const bool adds = its.role == Output::Role::sum;
    if (its.index && (its.index->kind() != Kind::integer || its.index->width != 1))
      reject("a table's row is picked by one integer");
    if (kind_of(cast(flat(its.value), its.dtype).dtype()) != its.value->kind() ||
        (adds && its.dtype > DType::bf16))
      reject("this output cannot be {}", name_of(its.dtype));
    if (its.parts < 1 || its.value->width % its.parts != 0 || (!adds && its.parts > 1))
      reject("this output cannot have {} parts", its.parts);
    // A store rounds by itself.
    if (!adds && its.value->is("cast") && its.value->dtype == its.dtype &&
        its.value->operands[0]->kind() == its.value->kind())
      its.value = NodePtr(its.value->operands[0]);
  }
}

void Graph::renumber() {
  const auto places_of = [&](const Node& node) {
    return node.is(Role::input) ? &input_places : node.is(Role::number) ? &number_places : nullptr;
  };
  for (const NodePtr& node : nodes) {
    if (auto* places = places_of(*node)) places->push_back(node->place());
  }
  std::ranges::sort(input_places);
  std::ranges::sort(number_places);
  rewrite([&](const Node& old, Node& copy) {
    if (const auto* places = places_of(old))
      copy.attributes[0] = std::ranges::lower_bound(*places, old.place()) - places->begin();
  });
}

void Graph::settle() {
  const std::unordered_set<const Node*> precise = precise_nodes(*this);
  std::unordered_map<const Node*, int> uses;
  for (const Output& output : outputs) ++uses[output.value.get()];
  for (const NodePtr& node : nodes) {
    for (const NodePtr& each : node->operands) ++uses[each.get()];
  }
  rewrite([&](const Node& old, Node& copy) {
    if (old.is_settled || old.kind() != Kind::real) return;
    copy.is_quick = !precise.contains(&old);
    const bool subtracts = old.is("subtract");
    // A product with another use stays rounded, so that x - amax(x) cannot be positive. One from
    // the forward pass may have had another there.
    for (std::size_t i = 0; (subtracts || old.is("add")) && i < 2; ++i) {
      const Node& product = *copy.operands[i];
      if (!(product.is("multiply") || product.is("square")) || product.width != old.width ||
          uses[old.operands[i].get()] > 1 || product.is_settled)
        continue;
      std::vector operands{product.operands.front(), product.operands.back(), copy.operands[1 - i]};
      NodePtr& negated = operands[i == 0 ? 2 : 0];
      if (subtracts) negated = make_node({&primitive("negate"), {negated}});
      copy = {&primitive("fma"), std::move(operands)};
      return;
    }
  });
  rewrite({});  // For those negations.
}

}  // namespace fusejit::fusion
