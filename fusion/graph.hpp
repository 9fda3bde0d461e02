/// A whole fused function, in canonical form.
#pragma once

#include <functional>

#include "fusion/node.hpp"

namespace fusejit::fusion {

struct Output {
  enum class Role : std::uint8_t {
    row,
    saved,  ///< A statistic that the backward pass will read.
    sum,    ///< Summed over the rows along which its tensor has size 1.
    put,    ///< Written to the row of a table that `index` picks.
  };

  std::int64_t width() const { return value->width / parts; }

  /// The floats in a row of its partial sums, which are read four at a time.
  std::int64_t pitch() const { return parts > 1 ? value->width : (value->width + 3) / 4 * 4; }

  NodePtr value;
  DType dtype;
  Role role = Role::row;
  std::int64_t parts = 1;  ///< A sum also adds up this many equal parts of each row.
  NodePtr index = {};
  bool wraps = false;
};

/// Nodes, and the inputs to read them from instead.
using Replacements = std::vector<std::pair<NodePtr, NodePtr>>;

/// Two spellings of a function give the same Graph. It shares equal nodes, and has no unused ones.
/// It also fixes each rounding: which products fuse with a sum, and what is approximated.
class Graph {
 public:
  explicit Graph(std::vector<Output> given, const Replacements& replacements = {});

  /// Of a function that was traced. Whatever else uses one of its outputs sees that rounded.
  static Graph traced(std::vector<Output> outputs);

  /// Reads text(), in the format that docs/formats.md gives. Throws unless it is well-formed.
  static Graph parse(std::string_view text);
  std::string text() const;

  bool has_products() const;

  std::vector<Output> outputs;
  std::vector<NodePtr> nodes;   ///< Each after its operands.
  std::vector<NodePtr> inputs;  ///< By their places, which are 0, 1 and so on.

  /// The places that the inputs and numbers had before unused ones were dropped.
  std::vector<int> input_places, number_places;

 private:
  /// Makes each node anew, after `change` has seen the old one and its copy with the new operands.
  void rewrite(const std::function<void(const Node& old, Node& copy)>& change);
  void replace(const Replacements& replacements);
  void check_outputs();
  void renumber();
  void settle();
};

/// All that `roots` need, each after its operands. It does not look past nodes that `stops_at`.
std::vector<NodePtr> needed_by(std::span<const Output> roots,
                               const std::function<bool(const Node&)>& stops_at = {});

/// The same function. After its outputs it gives the statistics that gradient() can read, and then
/// the index of each table.
Graph saving_statistics(const Graph& graph);

/// A backward pass. Before the unused ones were dropped, its inputs were the function's, then the
/// gradient of each output, then any saved statistics.
struct Gradient {
  std::optional<Graph> graph;  ///< None if every gradient is zero.
  std::vector<int> of;         ///< For each of its outputs, the input whose gradient that is.
};

/// `wanted` has a flag for each input, and `given` for each output. A table's gradient has a row
/// for each index, which the caller must scatter.
Gradient gradient(const Graph& graph, const std::vector<bool>& wanted,
                  const std::vector<bool>& given, bool reads_statistics);

}  // namespace fusejit::fusion
