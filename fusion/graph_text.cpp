// A Graph as text, with a line for each node and then for each output:
//
//     v0 = input dtype=bf16 width=4096 place=0
//     v1 = square v0
//     v2 = sum v1 groups=1
//     row v2 dtype=bf16
//
// Reading makes every node through make_node, and no word of the text reaches a kernel's source.
#include <algorithm>
#include <map>
#include <unordered_map>

#include "fusion/graph.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit::fusion {
namespace {

using Role = Primitive::Role;

constexpr std::string_view output_roles[]{"row", "saved", "sum", "put"};
constexpr std::size_t max_text_bytes = std::size_t{256} * max_nodes;

bool has_own_type(const Node& node) {
  return node.is(Role::input) || node.is(Role::constant) || node.is("cast");
}
bool has_own_width(const Node& node) { return node.is(Role::input) || node.is(Role::columns); }

std::string attributes_text(const Node& node) {
  std::string text;
  if (has_own_type(node)) text += formatted(" dtype={}", name_of(node.dtype));
  if (has_own_width(node)) text += formatted(" width={}", node.width);
  if (const auto value = node.constant()) {
    text += node.kind() == Kind::real ? formatted(" value={}", static_cast<float>(*value))
                                      : formatted(" value={}", node.attributes[0]);
  }
  for (std::size_t i = 0; const std::string& name : split(node.primitive->attributes, " ")) {
    const std::int64_t value = node.attributes.at(i++);
    if (name == "activation")
      text += formatted(" activation={}", activation_names[value]);
    else if (value != 0 || i == 1)
      text += formatted(" {}={}", name, value);
  }
  return node.is_quick ? text + " quick=1" : text;
}

/// The words of a line, after the one that says what it is.
class Words {
 public:
  Words(std::span<const std::string> words, const std::vector<NodePtr>& nodes) {
    for (const std::string& word : words) {
      if (const auto equals = word.find('='); equals != std::string::npos) {
        if (!named_.emplace(word.substr(0, equals), word.substr(equals + 1)).second)
          reject("{} is given twice", word.substr(0, equals));
        continue;
      }
      const auto place = parse_number<std::size_t>(std::string_view(word).substr(1));
      if (word[0] != 'v' || !place || *place >= nodes.size())
        reject("{} is no earlier value", word);
      operands.push_back(nodes[*place]);
    }
  }

  std::string take(const std::string& name, const char* fallback = nullptr) {
    auto found = named_.extract(name);
    if (found.empty() && fallback == nullptr) reject("{} is missing", name);
    return found.empty() ? fallback : found.mapped();
  }

  template <class Number = std::int64_t>
  Number take_number(const std::string& name, const char* fallback = nullptr) {
    const std::string text = take(name, fallback);
    if (const auto number = parse_number<Number>(text)) return *number;
    reject("{} cannot be '{}'", name, text);
  }

  void expect_end() const {
    if (!named_.empty()) reject("{} does not belong here", named_.begin()->first);
  }

  std::vector<NodePtr> operands;

 private:
  std::map<std::string, std::string> named_;
};

NodePtr read_node(const Primitive& its, Words& words) {
  Node node{.primitive = &its, .operands = words.operands, .is_settled = true};
  if (has_own_type(node)) node.dtype = parse_dtype(words.take("dtype"));
  if (has_own_width(node)) node.width = words.take_number("width");
  if (node.is(Role::constant)) {
    if (node.dtype != widest(node.kind())) reject("a constant is fp32, int64 or bool");
    const Expr value = node.kind() == Kind::real      ? Expr(words.take_number<float>("value"))
                       : node.kind() == Kind::integer ? Expr(words.take_number("value"))
                                                      : Expr(words.take_number("value") != 0);
    node.attributes = value.node()->attributes;
  }
  for (std::size_t i = 0; const std::string& name : split(its.attributes, " ")) {
    node.attributes.at(i++) =
        name == "activation"
            ? std::ranges::find(activation_names, words.take(name)) - activation_names
            : words.take_number(name, "0");
  }
  node.is_quick = words.take_number("quick", "0") != 0;
  return make_node(std::move(node));
}

Output read_output(Output::Role role, Words& words) {
  const bool puts = role == Output::Role::put;
  if (words.operands.size() != (puts ? 2 : 1)) reject("it has another number of operands");
  return {words.operands[0],
          parse_dtype(words.take("dtype")),
          role,
          words.take_number("parts", "1"),
          puts ? words.operands[1] : nullptr,
          puts && words.take_number("wraps", "0") != 0};
}

}  // namespace

std::string Graph::text() const {
  std::unordered_map<const Node*, std::size_t> places;
  const auto name = [&](const NodePtr& node) { return formatted(" v{}", places.at(node.get())); };
  std::string text;
  for (const NodePtr& node : nodes) {
    text += formatted("v{} = {}", places.size(), node->primitive->name);
    for (const NodePtr& each : node->operands) text += name(each);
    text += attributes_text(*node) + '\n';
    places.emplace(node.get(), places.size());
  }
  for (const Output& each : outputs) {
    text += formatted("{}{}{} dtype={}{}{}\n", output_roles[static_cast<int>(each.role)],
                      name(each.value), each.index ? name(each.index) : "", name_of(each.dtype),
                      each.parts > 1 ? formatted(" parts={}", each.parts) : "",
                      each.wraps ? " wraps=1" : "");
  }
  return text;
}

Graph Graph::parse(std::string_view text) {
  if (text.size() > max_text_bytes) reject("a graph takes at most {}", format_size(max_text_bytes));
  std::vector<NodePtr> nodes;
  std::vector<Output> outputs;
  for (const std::string& line : split(decode_text(std::string(text)), "\r\n")) {
    const std::vector<std::string> all = split(line, " \t");
    if (all.empty()) continue;
    within(formatted("the graph's line {}", nodes.size() + outputs.size() + 1), [&] {
      const auto* role = std::ranges::find(output_roles, all[0]);
      const bool is_node = role == std::end(output_roles);
      if (is_node && (all.size() < 3 || all[0] != formatted("v{}", nodes.size()) || all[1] != "="))
        reject("expected 'v{} = ...', or an output", nodes.size());
      if (nodes.size() + outputs.size() > max_nodes) reject("the limit is {} lines", max_nodes);
      Words words{std::span(all).subspan(is_node ? 3 : 1), nodes};
      if (is_node)
        nodes.push_back(read_node(primitive(all[2]), words));
      else
        outputs.push_back(read_output(static_cast<Output::Role>(role - output_roles), words));
      words.expect_end();
    });
  }
  Graph graph(std::move(outputs));
  for (const std::vector<int>* places : {&graph.input_places, &graph.number_places}) {
    if (!places->empty() && places->back() != std::ssize(*places) - 1)
      reject("the graph must use its inputs and numbers at places 0, 1 and so on, each once");
  }
  return graph;
}

}  // namespace fusejit::fusion
