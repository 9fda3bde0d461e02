// Reverse mode. The backward pass is another Graph, which computes the forward values again.
#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "fusion/graph.hpp"
#include "support/error.hpp"

namespace fusejit::fusion {
namespace {

using Role = Primitive::Role;
using NodeMap = std::unordered_map<const Node*, NodePtr>;

bool is_statistic(const NodePtr& node) { return node->is(Role::reduction); }

bool repeats_whole_row(const Node& node) {
  return node.is(Role::repeat) && node.groups() == 1 && node.operands[0]->width > 1;
}

/// Moves a repeat of a whole row, as of a weight over heads, down to the inputs. Their gradients
/// can then be summed over the heads along with the rows, rather than across threads.
class RepeatSinker {
 public:
  NodePtr operator()(const NodePtr& node, std::int64_t times = 1) {
    if (node->width == 1) times = 1;
    if (const auto found = made_[times].find(node.get()); found != made_[times].end())
      return found->second;
    NodePtr result;
    if (repeats_whole_row(*node)) {
      result = (*this)(node->operands[0], times * node->attributes[1]);
    } else if (times == 1 || node->is(Role::elementwise)) {
      Node copy = *node;
      for (NodePtr& each : copy.operands) each = (*this)(each, times);
      result = make_node(std::move(copy));
    } else {
      result = restructure("repeat", {flat((*this)(node))}, {1, times}).node();
    }
    return made_[times][node.get()] = result;
  }

 private:
  std::unordered_map<std::int64_t, NodeMap> made_;
};

class ReversePass {
 public:
  void add(const NodePtr& node, Expr gradient) {
    gradient = gradient.width() > node->width ? sum(flat(gradient.node()))
                                              : expand(flat(gradient.node()), {node->width});
    const auto [known, is_first] = gradients_.emplace(node.get(), gradient);
    if (!is_first) known->second = known->second + gradient;
  }

  /// Gives the gradient of each input that is wanted and reached.
  std::vector<std::pair<int, Output>> run(const std::vector<NodePtr>& nodes,
                                          const std::vector<bool>& wanted) {
    std::unordered_map<const Node*, int> uses;
    for (const NodePtr& node : nodes) {
      const auto matters = [&](const NodePtr& each) { return matters_.contains(each.get()); };
      const bool passes =
          node->primitive->derivative && std::ranges::any_of(node->operands, matters);
      if (node->kind() == Kind::real && (node->is(Role::input) ? wanted.at(node->place()) : passes))
        matters_.insert(node.get());
      for (const NodePtr& each : node->operands) ++uses[each.get()];
    }
    std::vector<std::pair<int, Output>> found;
    for (const NodePtr& each : std::views::reverse(nodes)) {
      const auto gradient = gradients_.find(each.get());
      if (gradient == gradients_.end() || !matters_.contains(each.get())) continue;
      const Node* its = each.get();
      if (repeats_whole_row(*its) && uses[its->operands[0].get()] == 1 &&
          !gradients_.contains(its->operands[0].get()) && its->operands[0]->dtype <= DType::bf16)
        its = its->operands[0].get();
      if (!its->is(Role::input)) {
        pass_back(each, gradient->second);
        continue;
      }
      const std::int64_t parts = each->width / its->width;
      const auto role = its->is_broadcast() || parts > 1 ? Output::Role::sum : Output::Role::row;
      found.push_back({its->place(), {gradient->second.node(), its->dtype, role, parts}});
    }
    std::ranges::sort(found, {}, &std::pair<int, Output>::first);
    return found;
  }

 private:
  void pass_back(const NodePtr& node, const Expr dy) {  // NOLINT: add() may move the original.
    const auto operand = [&](std::size_t i) {
      return flat(node->operands[std::min(i, node->operands.size() - 1)]);
    };
    for (std::size_t i = 0; i < node->operands.size(); ++i) {
      if (!matters_.contains(node->operands[i].get())) continue;
      add(node->operands[i],
          node->primitive->derivative({*node, wide(flat(node)), dy, wide(operand(0)),
                                       wide(operand(1)), wide(operand(2)), i}));
    }
  }

  /// fp8 mixes with no other type.
  static Expr wide(const Expr& x) { return retyped(x, widest(x.node()->kind())); }

  std::unordered_map<const Node*, Expr> gradients_;
  std::unordered_set<const Node*> matters_;  ///< Those that a wanted input reaches.
};

}  // namespace

Graph saving_statistics(const Graph& graph) {
  std::vector<Output> outputs = graph.outputs;
  for (const NodePtr& node : graph.nodes) {
    if (is_statistic(node)) outputs.push_back({node, node->dtype, Output::Role::saved});
  }
  for (const NodePtr& input : graph.inputs) {
    for (const NodePtr& index : input->operands)
      outputs.push_back({index, DType::int64, Output::Role::saved});
  }
  return Graph(std::move(outputs));
}

Gradient gradient(const Graph& graph, const std::vector<bool>& wanted,
                  const std::vector<bool>& given, bool reads_statistics) {
  if (wanted.size() != graph.inputs.size() || given.size() != graph.outputs.size())
    reject("the function has {} inputs and {} outputs", graph.inputs.size(), graph.outputs.size());
  RepeatSinker sunk;
  ReversePass pass;
  std::vector<Output> outputs = graph.outputs;
  auto place = static_cast<int>(graph.inputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i, ++place) {
    Output& its = outputs[i];
    its.value = sunk(its.value);
    if (!given[i] || its.value->kind() != Kind::real) continue;
    if (its.role != Output::Role::row) reject("only a function of rows has a gradient");
    pass.add(its.value, cast(input({place, its.dtype, its.width()}), DType::fp32));
  }
  Replacements statistics;
  for (const NodePtr& node : graph.nodes) {
    if (reads_statistics && is_statistic(node))
      statistics.emplace_back(sunk(node), input({place++, node->dtype, node->width}).node());
  }

  Gradient result;
  std::vector<Output> gradients;
  for (auto& [input, output] : pass.run(needed_by(outputs), wanted)) {
    result.of.push_back(input);
    gradients.push_back(std::move(output));
  }
  if (!gradients.empty()) result.graph.emplace(std::move(gradients), statistics);
  return result;
}

}  // namespace fusejit::fusion
