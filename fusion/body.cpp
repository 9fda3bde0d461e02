// Turns a graph into scalar terms. A column map moves no data: it only changes the column at which
// its operand is evaluated, all the way down to the loads.
#include "fusion/body.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>

#include "support/error.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit::fusion {
namespace {

using Role = Primitive::Role;
using SinkKind = Body::Sink::Kind;

constexpr int max_parts = 4;

std::string_view type_of(Kind kind) {
  return kind == Kind::real ? "float" : kind == Kind::integer ? "int64" : "bool";
}

int bytes_of(DType dtype) { return static_cast<int>(size_of(dtype)); }

/// The largest power of two that divides `size`, up to `most`.
int power_dividing(std::int64_t size, int most) { return static_cast<int>(std::gcd(size, most)); }

std::string literal(const Node& node) {
  if (node.kind() == Kind::boolean) return node.attributes[0] != 0 ? "true" : "false";
  if (node.kind() == Kind::integer) return formatted("int64({})", to_literal(node.attributes[0]));
  const auto value = static_cast<float>(node.constant().value_or(0));
  if (std::isnan(value)) return "not_a_number";
  if (std::isinf(value)) return value > 0 ? "infinity" : "-infinity";
  const std::string digits = formatted("{}", value);
  return digits + (digits.find_first_of(".e") == std::string::npos ? ".0f" : "f");
}

std::string code_of(const Node& node) {
  const Primitive& its = *node.primitive;
  if (node.is("cast")) {
    std::string value = node.operands[0]->kind() == node.kind()
                            ? "{0}"
                            : formatted("static_cast<{}>({{0}})", type_of(node.kind()));
    if (node.dtype == widest(node.kind())) return value;
    return formatted("rounded<{}>({})", device_type(node.dtype), value);
  }
  if (node.is("divide") && node.kind() == Kind::real && !node.is_quick) {
    const Node& divisor = *node.operands[1];
    if (divisor.width < node.width || divisor.is(Role::repeat)) return "divide_by_shared({0}, {1})";
  }
  std::string code(node.is_quick ? its.quick_code : its.code);
  if (its.attributes != "activation") return code;
  return replace_all(code, "{1}", activation_names[node.attributes[0]]);
}

/// How the columns of one width are given to threads. Where the row is a cat of a few parts, as in
/// RoPE, a thread takes the same pack of each, and so knows at compile time which part it is in.
struct ColumnMap {
  void note_cats(const Node& node, std::set<const Node*>& seen) {
    if (!seen.insert(&node).second || !(node.is(Role::elementwise) || node.is(Role::cat))) return;
    if (node.is(Role::cat)) {
      if (cat_groups == 0) cat_groups = node.groups();
      if (cat_groups != node.groups()) return;
      for (const NodePtr& each : node.operands) part = std::gcd(part, each->width / cat_groups);
    }
    for (const NodePtr& each : node.operands) note_cats(*each, seen);
  }

  std::int64_t cat_groups = 0, part = 0;
};

class Lowering {
 public:
  /// Thrown for a reduction or a product that an earlier kernel must store.
  struct Needs {
    NodePtr node;
  };

  Lowering(const std::vector<Target>& targets, std::int64_t groups, const Stored& stored)
      : stored_(stored) {
    body_.groups = groups;
    survey(targets);
    for (const auto& [output, slot] : targets) write(output, slot);
  }

  Lowering(const std::vector<Segment>& segments, Slot factor, const Stored& stored)
      : stored_(stored) {
    const auto& operands = segments.front().products.front()->operands;
    const auto add_factor = [&](Slot slot) {
      const int tensor = add_tensor(slot, operands[1]->dtype, false);
      align(tensor, 16 / bytes_of(operands[1]->dtype));
      return tensor;
    };
    body_.factor = add_factor(factor);
    body_.factor_width = operands[0]->width;
    for (const Segment& segment : segments) {
      const auto loop = static_cast<int>(body_.loops.size());
      body_.loops.push_back({segment.products.front()->width, 1});
      const Index t = terms().variable({.code = "t", .loop = loop, .uses_others = true},
                                       body_.loops[loop].packs - 1);
      own_column_ = {loop, t, t};
      values_.clear();
      for (int i = 0; const NodePtr& product : segment.products) {
        body_.loops[loop].weights.push_back(add_factor(product->operands[1]->place()));
        values_[{product.get(), product->width == 1 ? Index() : t}] =
            terms().add({.code = formatted("sums[{}]", i++), .type = "float", .loop = loop});
      }
      for (const auto& [output, slot] : segment.targets) write(output, slot);
    }
  }

  Body take() { return std::move(body_); }

 private:
  /// A pack of a row, and the column of its element `i`.
  struct Place {
    int loop;
    Index first, element;
  };

  void survey(const std::vector<Target>& targets) {
    std::vector<Output> outputs;
    std::set<const Node*> seen;
    int written = 0, read = 2;  // The largest elements, in bytes.
    for (const auto& [output, slot] : targets) {
      outputs.push_back(output);
      maps_[output.value->width].note_cats(*output.value, seen);
      if (output.value->width > body_.groups && output.role != Output::Role::sum)
        written = std::max({written, 2, bytes_of(output.dtype)});
    }
    const auto is_stored = [&](const Node& node) { return stored_.contains(&node); };
    for (const NodePtr& node : needed_by(outputs, is_stored)) {
      if (node->is(Role::input) && node->width > body_.groups && node->kind() == Kind::real)
        read = std::max(read, bytes_of(node->dtype));
      if (!node->is(Role::reduction) || is_stored(*node)) continue;
      maps_[node->operands[0]->width].note_cats(*node->operands[0], seen);
      if (node->is("sum_exp")) exponentials_[{node->operands[0].get(), node->groups()}] = node;
    }
    pack_ = 16 / (written > 0 ? written : read);
  }

  Index group() { return terms().variable({.code = "g", .uses_others = true}, body_.groups - 1); }

  /// What a thread takes of a row of this width in one step.
  std::vector<Place> places(std::int64_t width) {
    if (own_column_) return {*own_column_};
    const std::int64_t columns = width / body_.groups;
    const auto [cat_groups, cat_part] = maps_[width];
    std::int64_t part = columns, parts = 1;
    int pack = power_dividing(columns, pack_);
    if (cat_groups > 0 && cat_groups % body_.groups == 0 &&
        width / cat_groups <= max_parts * cat_part && (cat_part % pack == 0 || cat_part > 32)) {
      part = cat_part;
      parts = width / cat_groups / part;
      pack = power_dividing(part, pack);
    }
    const Body::Loop wanted{columns / parts / pack, pack};
    auto& loops = body_.loops;
    const auto loop = static_cast<int>(
        std::ranges::find_if(
            loops, [&](auto& it) { return it.packs == wanted.packs && it.pack == pack; }) -
        loops.begin());
    if (loop == std::ssize(loops)) loops.push_back(wanted);

    Term element{.code = "i", .loop = loop, .uses_element = true};
    std::iota(element.by_element.begin(), element.by_element.end(), 0);
    const Index t =
        terms().variable({.code = "t", .loop = loop, .uses_others = true}, wanted.packs - 1);
    const auto [period, within] = terms().divide(t * pack, part);
    std::vector<Place> all;
    for (std::int64_t each = 0; each < parts; ++each) {
      const Index first = group() * columns + period * (parts * part) + each * part + within;
      all.push_back({loop, first, first + terms().variable(element, pack - 1)});
    }
    return all;
  }

  void write(const Output& output, Slot slot) {
    const int tensor = add_tensor(slot, output.dtype, true);
    const bool adds = output.role == Output::Role::sum;
    const int row = adds ? tensor : row_of(tensor, output.index, output.wraps);
    for (const Place& place : places(output.value->width)) {
      const int value = at(output.value, place.element);
      const int stage = std::max(terms()[value].stage, adds ? 0 : terms()[row].stage);
      body_.sinks.push_back({adds ? SinkKind::sum_over_rows : SinkKind::store, place.loop, stage,
                             value, row, terms().term_of(place.first), output.dtype,
                             output.pitch()});
      align(tensor, body_.loops[place.loop].pack);
    }
  }

  /// The term of a node's value at a column.
  int at(const NodePtr& node, const Index& given) {
    const Index column = node->width == 1 ? Index() : given;
    if (const auto known = values_.find({node.get(), column}); known != values_.end())
      return known->second;
    if (values_.size() > 100'000) reject("the function has too many column maps; split it in two");
    const int term = evaluate(node, column);
    return values_[{node.get(), column}] = term;
  }

  int evaluate(const NodePtr& pointer, const Index& column) {
    const Node& node = *pointer;
    const std::string_view type = type_of(node.kind());
    if (const auto stored = stored_.find(&node); stored != stored_.end())
      return read(node, stored->second, column);
    switch (node.primitive->role) {
      case Role::input:
        return read(node, node.place(), column);
      case Role::number:
        return terms().add({formatted("arguments.numbers[{}]", node.place()), {}, type});
      case Role::constant:
        return terms().add({literal(node), {}, type});
      case Role::columns:
        return terms().add({"int64({0})", {terms().term_of(column)}, type});
      case Role::elementwise:
        return elementwise(node, column);
      case Role::reduction:
        return reduced(pointer, column);
      case Role::product:
        throw Needs{pointer};  // NOLINT
      default:
        return mapped(node, column);
    }
  }

  int elementwise(const Node& node, const Index& column) {
    std::vector<int> operands;
    for (const NodePtr& each : node.operands) operands.push_back(at(each, column));
    if (node.is("detach")) return operands[0];
    // A slice's gradient is padded with zeros.
    for (std::size_t i = 0; node.is("add") && i < 2; ++i) {
      if (terms()[operands[i]].code == "0.0f") return operands[1 - i];
    }
    if (node.width > body_.groups && !node.primitive->quick_code.empty())
      body_.function_registers = std::max(body_.function_registers, node.is_quick ? 16 : 32);
    return terms().add({code_of(node), std::move(operands), type_of(node.kind())});
  }

  int mapped(const Node& node, const Index& column) {
    const NodePtr& operand = node.operands[0];
    const auto [groups, first, second] = node.attributes;
    const auto [group, within] = terms().divide(column, node.width / groups);
    const std::int64_t size = operand->width / groups;
    const Index start = group * size;
    if (node.is(Role::slice)) return at(operand, start + first + within);
    if (node.is(Role::repeat)) return at(operand, start + terms().divide(within, size).remainder);
    if (node.is(Role::cat)) return selected(node, group, within);
    if (node.is(Role::gather)) {
      const Term checked{.code = formatted("checked({{0}}, {})", size),
                         .operands = {at(node.operands[1], column)},
                         .uses_others = true,
                         .uses_data = true};
      return at(operand, start + terms().variable(checked, size - 1));
    }
    const std::int64_t run = size / first / second;
    const auto [swapped, inner] = terms().divide(within, run);
    const auto [minor, major] = terms().divide(swapped, first);
    return at(operand, start + (major * second + minor) * run + inner);
  }

  /// Of a cat. Where the part is not known yet, each is evaluated at some column that it has.
  int selected(const Node& node, const Index& group, const Index& within) {
    int value = -1;
    std::int64_t end = 0;
    for (const NodePtr& part : node.operands) {
      const std::int64_t size = part->width / node.groups(), begin = std::exchange(end, end + size);
      if (within.constant >= end || terms().most(within) < begin) continue;
      const Index own = terms().divide(within + (size - begin % size), size).remainder;
      const int its = at(part, group * size + own);
      value = value < 0 || value == its
                  ? its
                  : terms().add({formatted("{{0}} < {} ? {{1}} : {{2}}", begin),
                                 {terms().term_of(within), value, its},
                                 type_of(node.kind())});
    }
    return value;
  }

  int reduced(const NodePtr& node, const Index& column) {
    if (own_column_ || node->groups() != body_.groups || column != group())
      throw Needs{node};  // NOLINT
    const std::string_view type = type_of(node->kind());
    const NodePtr& operand = node->operands[0];
    if (const auto its = exponentials_.find({operand.get(), node->groups()});
        node->is("amax") && its != exponentials_.end()) {
      Term maximum = terms()[at(its->second, column)];
      maximum.code = replace_all(maximum.code, "value", "maximum");
      return terms().add(std::move(maximum));
    }
    std::vector<Body::Sink> sinks;
    int stage = 0;
    for (const Place& place : places(operand->width)) {
      sinks.push_back({SinkKind::reduce, place.loop, 0, at(operand, place.element), 0});
      stage = std::max(stage, terms()[sinks.back().value].stage);
    }
    const auto number = static_cast<int>(body_.reductions.size());
    body_.reductions.push_back({formatted("{}<{}>", node->primitive->code, type), stage});
    for (Body::Sink& sink : sinks) {
      sink.stage = stage;
      sink.target = number;
      body_.sinks.push_back(sink);
    }
    return terms().add({.code = formatted("r{}.value", number), .type = type, .stage = stage + 1});
  }

  /// From a pack where the elements lie close together, and otherwise one by one.
  int read(const Node& node, Slot slot, const Index& column) {
    const bool is_input = node.is(Role::input), is_table = is_input && !node.operands.empty();
    const int tensor = add_tensor(slot, node.dtype, false);
    const int row = row_of(tensor, is_table ? node.operands[0] : nullptr, node.wraps());
    const std::string_view type = type_of(node.kind());
    const auto alone = [&] {
      return terms().add({"read<Spec>({0}, {1})", {row, terms().term_of(column)}, type});
    };
    Index base, offset = column.constant;
    int loop = -1, alignment = power_dividing(node.width, 16 / bytes_of(node.dtype));
    for (const auto& [id, factor] : column.factors) {
      const Term& term = terms()[id];
      if (term.uses_data || (term.uses_element && term.uses_others)) return alone();
      (term.uses_element ? offset : base).factors[id] = factor;
      if (!term.uses_element) alignment = power_dividing(factor, alignment);
      loop = std::max(loop, term.loop);
    }
    if (loop < 0 || own_column_) return alone();

    const int pack = body_.loops[loop].pack;
    const auto offsets = terms()[terms().term_of(offset)].by_element;
    const auto [least, most] = std::ranges::minmax(std::span(offsets).first(pack));
    if (most - least >= 4 * pack) return alone();
    alignment =
        std::min(alignment, static_cast<int>(std::bit_ceil<std::uint64_t>(most - least + 1)));
    const std::int64_t begin = least / alignment * alignment;
    const auto count = static_cast<int>((most / alignment + 1) * alignment - begin);
    // A Pack is read in whole words, and in the widest accesses that divide it.
    const int bytes = count * bytes_of(node.dtype);
    if ((bytes > 4 && bytes % 4 != 0) ||
        power_dividing(bytes, 16) > alignment * bytes_of(node.dtype))
      return alone();
    align(tensor, alignment);

    const Body::Load wanted{row,        terms().term_of(base + begin),  loop, count,
                            node.dtype, is_input && node.is_broadcast()};
    const auto [found, is_new] =
        loads_.try_emplace({row, wanted.column, loop, count}, static_cast<int>(body_.loads.size()));
    if (is_new) body_.loads.push_back(wanted);
    return terms().add({.code = formatted("x{}[s][{{0}}]", found->second),
                        .operands = {terms().term_of(offset + -begin)},
                        .type = type,
                        .loop = loop,
                        .stage = terms()[row].stage,
                        .load = found->second});
  }

  int add_tensor(Slot slot, DType dtype, bool is_written) {
    auto& all = body_.tensors;
    const auto found = std::ranges::find(all, slot, &Body::Tensor::slot) - all.begin();
    if (found == std::ssize(all)) all.push_back({slot, dtype, is_written});
    return static_cast<int>(found);
  }

  void align(int tensor, int elements) {
    int& alignment = body_.tensors[tensor].alignment;
    alignment = std::max(alignment, elements);
  }

  int row_of(int tensor, const NodePtr& index, bool wraps) {
    const int row = terms().add({formatted("row{}", tensor), {}, "auto"});
    if (index == nullptr) return row;
    return terms().add(
        {formatted("table_row<{}>({{0}}, arguments.tensors[{}], {{1}})", wraps, tensor),
         {row, at(index, 0)},
         "auto"});
  }

  Terms& terms() { return body_.terms; }

  Body body_;
  const Stored& stored_;
  int pack_ = max_pack;
  std::optional<Place> own_column_;         ///< In an epilogue.
  std::map<std::int64_t, ColumnMap> maps_;  ///< By width.
  std::map<std::pair<const Node*, std::int64_t>, NodePtr> exponentials_;
  std::map<std::pair<const Node*, Index>, int> values_;
  std::map<std::array<int, 4>, int> loads_;
};

}  // namespace

bool Body::has(Sink::Kind kind) const { return std::ranges::count(sinks, kind, &Sink::kind) > 0; }
int Body::last_stage() const { return std::ranges::max(sinks, {}, &Sink::stage).stage; }

std::vector<int> Body::loads_for(const std::function<bool(const Sink&)>& chosen) const {
  std::vector<bool> is_needed(terms.size());
  for (const Sink& sink : sinks) is_needed[sink.value] = is_needed[sink.value] || chosen(sink);
  std::set<int> found;
  for (auto id = static_cast<int>(terms.size()); id-- > 0;) {
    if (!is_needed[id]) continue;
    if (terms[id].load >= 0) found.insert(terms[id].load);
    for (const int operand : terms[id].operands) is_needed[operand] = true;
  }
  return {found.begin(), found.end()};
}

bool Body::can_overwrite(Slot input, Slot output, const std::vector<int>& held) const {
  const auto row_of = [&](Slot slot) {
    return formatted("row{}", std::ranges::find(tensors, slot, &Tensor::slot) - tensors.begin());
  };
  const std::string read = row_of(input), written = row_of(output);
  for (int id = 0; id < std::ssize(terms); ++id) {
    const auto& operands = terms[id].operands;
    if (!operands.empty() && terms[operands[0]].code == read) return false;  // Not in a pack.
  }
  for (int id = 0; id < std::ssize(loads); ++id) {
    const Load& load = loads[id];
    if (terms[load.row].code != read) continue;
    const auto store = std::ranges::find_if(sinks, [&](const Sink& it) {
      return it.kind == Sink::Kind::store && terms[it.target].code == written &&
             it.loop == load.loop && it.column == load.column &&
             load.count == loops[load.loop].pack;
    });
    if (store == sinks.end()) return false;
    const auto later = loads_for([&](const Sink& it) { return it.stage > store->stage; });
    if (std::ranges::binary_search(later, id) && !std::ranges::binary_search(held, id))
      return false;
  }
  return true;
}

std::variant<Body, NodePtr> lower(const std::vector<Target>& targets, std::int64_t groups,
                                  const Stored& stored) try {
  return Lowering(targets, groups, stored).take();
} catch (const Lowering::Needs& needs) {
  return needs.node;
}

std::variant<Body, NodePtr> lower_epilogue(const std::vector<Segment>& segments, Slot factor,
                                           const Stored& stored) try {
  return Lowering(segments, factor, stored).take();
} catch (const Lowering::Needs& needs) {
  return needs.node;
}

std::string device_type(DType dtype) {
  if (kind_of(dtype) == Kind::real) return std::string(name_of(dtype));
  return formatted("Integer<{}>", cuda_type(dtype).name);
}

}  // namespace fusejit::fusion
