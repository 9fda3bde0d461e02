// Cuts a graph into kernels.
#include "fusion/schedule.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace fusejit::fusion {
namespace {

using Role = Primitive::Role;
using Sink = Body::Sink;

constexpr std::size_t max_kernels = 24;

/// Puts off each store whose loads the last stage makes anyway, so that it may overwrite them.
void store_last(Body& body) {
  const int last = body.last_stage();
  const auto at_end = body.loads_for([&](const Sink& it) { return it.stage == last; });
  for (Sink& sink : body.sinks) {
    const auto own = body.loads_for([&](const Sink& it) { return &it == &sink; });
    if (sink.kind == Sink::Kind::store && std::ranges::includes(at_end, own)) sink.stage = last;
  }
}

class Scheduler {
 public:
  Scheduler(Schedule& schedule, Slot first_free, bool has_clusters)
      : schedule_(schedule), first_free_(first_free), has_clusters_(has_clusters) {}

  void write(std::vector<Target> targets) {
    while (!targets.empty()) {
      if (const auto products = needed_for(targets, Role::product); !products.empty()) {
        multiply(products, targets);
        continue;
      }
      // The last reduction says what a group is. Targets that do not fit that wait for their turn.
      const std::vector<NodePtr> all = needed_for(targets, Role::reduction);
      const std::int64_t groups = all.empty() ? 1 : all.back()->groups();
      std::vector<Target> chosen, others;
      for (const Target& each : targets)
        (each.output.value->width % groups == 0 ? chosen : others).push_back(each);
      if (chosen.empty()) {
        store(siblings(all.back(), all));
        continue;
      }
      auto lowered = lower(chosen, groups, stored_);
      if (const NodePtr* needed = std::get_if<NodePtr>(&lowered)) {
        store(siblings(*needed, all));
      } else if (const auto tiling = choose_tiling(std::get<Body>(lowered), has_clusters_)) {
        if (tiling->is_streamed) store_last(std::get<Body>(lowered));
        schedule_.kernels.push_back({std::get<Body>(std::move(lowered)), *tiling});
        targets = std::move(others);
      } else {
        store(needed_for(chosen, Role::reduction));
      }
    }
  }

 private:
  /// Writes and removes the targets that end the first product and those of the same factor. Or
  /// else it stores something that stands in the way.
  void multiply(std::vector<NodePtr> products, std::vector<Target>& targets) {
    const NodePtr factor = products.front()->operands[0];
    const DType dtype = products.front()->operands[1]->dtype;
    std::erase_if(products, [&](const NodePtr& it) {
      return it->operands[0] != factor || it->operands[1]->dtype != dtype;
    });
    if (products.size() > max_segments) products.resize(max_segments);

    std::vector<Target> others;
    const auto segments = segments_of(products, targets, others);
    if (!segments) return store(products);
    const bool is_in_memory =
        factor->is(Role::input) && factor->operands.empty() && factor->dtype == dtype;
    const Slot slot = is_in_memory ? factor->place() : next_slot();
    auto lowered = lower_epilogue(*segments, slot, stored_);
    if (const NodePtr* needed = std::get_if<NodePtr>(&lowered)) {
      const bool comes_first = needed_for({{{*needed, {}}, 0}}, Role::product).empty();
      return store(comes_first ? siblings(*needed, needed_for(targets, Role::reduction))
                               : products);
    }
    TiledBody kernel{std::get<Body>(std::move(lowered)), product_tiling};
    if (!is_in_memory) {
      schedule_.stored.push_back(cast(flat(factor), dtype).node());
      kernel.prologue = prologue_for(kernel.body, {{factor, dtype, Output::Role::saved}, slot});
    }
    count_cut();
    schedule_.kernels.push_back(std::move(kernel));
    targets = std::move(others);
  }

  /// None unless each target that needs `products` needs no others, and can be in a segment.
  std::optional<std::vector<Segment>> segments_of(const std::vector<NodePtr>& products,
                                                  const std::vector<Target>& targets,
                                                  std::vector<Target>& others) const {
    const auto is_in = [](const std::vector<NodePtr>& all) {
      return [&all](const NodePtr& it) { return std::ranges::count(all, it) > 0; };
    };
    std::vector<Segment> segments;
    for (const Target& target : targets) {
      Segment joined{{target}, needed_for({target}, Role::product)};
      if (std::ranges::none_of(joined.products, is_in(products))) {
        others.push_back(target);
        continue;
      }
      const auto fits = [&](const NodePtr& it) {
        return is_in(products)(it) && it->width == target.output.value->width;
      };
      if (target.output.role == Output::Role::sum || !std::ranges::all_of(joined.products, fits))
        return std::nullopt;
      std::erase_if(segments, [&](const Segment& it) {
        if (std::ranges::none_of(it.products, is_in(joined.products))) return false;
        std::ranges::copy(it.targets, std::back_inserter(joined.targets));
        joined.products = needed_for(joined.targets, Role::product);
        return true;
      });
      if (joined.products.size() > 2) return std::nullopt;
      segments.push_back(std::move(joined));
    }
    return segments;
  }

  /// Null if other kernels have to make the factor.
  std::shared_ptr<const TiledBody> prologue_for(const Body& epilogue, const Target& factor) {
    auto lowered = lower({factor}, 1, stored_);
    Body* body = std::get_if<Body>(&lowered);
    if (body != nullptr && held_factor_rows(epilogue) > 0) {
      if (const auto tiling = prologue_tiling(*body))
        return std::make_shared<const TiledBody>(TiledBody{std::move(*body), *tiling});
    }
    write({factor});
    return nullptr;
  }

  Slot next_slot() const { return first_free_ + static_cast<Slot>(schedule_.stored.size()); }

  void count_cut() {
    if (++cuts_ >= max_kernels)
      reject("the function needs over {} kernels; split it in two", max_kernels);
  }

  /// The nodes of one role that are still to be computed.
  std::vector<NodePtr> needed_for(const std::vector<Target>& targets, Role role) const {
    std::vector<Output> outputs;
    for (const Target& each : targets) outputs.push_back(each.output);
    const auto is_stored = [&](const Node& node) { return stored_.contains(&node); };
    std::vector<NodePtr> nodes = needed_by(outputs, is_stored);
    std::erase_if(nodes, [&](const NodePtr& it) { return !it->is(role) || is_stored(*it); });
    return nodes;
  }

  /// Those that one pass over the same values gives.
  static std::vector<NodePtr> siblings(const NodePtr& node, std::vector<NodePtr> all) {
    std::erase_if(all, [&](const NodePtr& it) {
      return it->operands != node->operands || it->groups() != node->groups();
    });
    return all;
  }

  void store(const std::vector<NodePtr>& nodes) {
    count_cut();
    std::vector<Target> targets;
    for (const NodePtr& node : nodes) {
      targets.push_back({{node, node->dtype, Output::Role::saved}, next_slot()});
      schedule_.stored.push_back(node);
    }
    write(targets);
    for (const auto& [output, slot] : targets) stored_[output.value.get()] = slot;
  }

  Schedule& schedule_;
  Slot first_free_;
  bool has_clusters_;
  Stored stored_;
  std::size_t cuts_ = 0;
};

}  // namespace

std::vector<int> TiledBody::held_loads() const {
  const auto reduced = body.loads_for([](const Sink& it) { return it.kind == Sink::Kind::reduce; });
  std::vector<int> held;
  for (int id = 0; !tiling.is_streamed && id < std::ssize(body.loads); ++id) {
    const bool has_room = tiling.holds_all || std::ranges::binary_search(reduced, id);
    if (tiling.sums ? !body.loads[id].is_broadcast : has_room) held.push_back(id);
  }
  return held;
}

Schedule::Schedule(const Graph& graph, bool has_clusters) {
  auto slot = static_cast<Slot>(graph.inputs.size());
  std::vector<Target> targets;
  for (const Output& output : graph.outputs) targets.push_back({output, slot++});
  Scheduler(*this, slot, has_clusters).write(std::move(targets));
}

bool Schedule::can_overwrite(Slot input, Slot output) const {
  if (std::ranges::any_of(kernels, &TiledBody::has_products)) return false;
  bool is_written = false;
  for (const TiledBody& kernel : kernels) {
    is_written |= std::ranges::count(kernel.body.tensors, output, &Body::Tensor::slot) > 0;
    if (is_written && !kernel.body.can_overwrite(input, output, kernel.held_loads())) return false;
  }
  return true;
}

}  // namespace fusejit::fusion
