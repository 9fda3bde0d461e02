// Cuts a graph into kernels.
#include "fusion/schedule.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace fusejit::fusion {
namespace {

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
      // The last reduction says what a group is. Targets that do not fit that wait for their turn.
      const std::vector<NodePtr> all = reductions_for(targets);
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
        store(reductions_for(chosen));
      }
    }
  }

 private:
  std::vector<NodePtr> reductions_for(const std::vector<Target>& targets) const {
    std::vector<Output> outputs;
    for (const Target& each : targets) outputs.push_back(each.output);
    const auto is_stored = [&](const Node& node) { return stored_.contains(&node); };
    std::vector<NodePtr> nodes = needed_by(outputs, is_stored);
    std::erase_if(nodes, [&](const NodePtr& it) {
      return !it->is(Primitive::Role::reduction) || is_stored(*it);
    });
    return nodes;
  }

  /// Those that one pass over the same values gives.
  static std::vector<NodePtr> siblings(const NodePtr& node, std::vector<NodePtr> all) {
    std::erase_if(all, [&](const NodePtr& it) {
      return it->operands != node->operands || it->groups() != node->groups();
    });
    return all;
  }

  void store(const std::vector<NodePtr>& reductions) {
    if (++cuts_ >= max_kernels)
      reject("the function needs over {} kernels; split it in two", max_kernels);
    std::vector<Target> targets;
    for (const NodePtr& node : reductions) {
      targets.push_back({{node, node->dtype, Output::Role::saved},
                         first_free_ + static_cast<Slot>(schedule_.stored.size())});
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
  bool is_written = false;
  for (const TiledBody& kernel : kernels) {
    is_written |= std::ranges::count(kernel.body.tensors, output, &Body::Tensor::slot) > 0;
    if (is_written && !kernel.body.can_overwrite(input, output, kernel.held_loads())) return false;
  }
  return true;
}

}  // namespace fusejit::fusion
