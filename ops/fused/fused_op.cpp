#include "ops/fused/fused_op.hpp"

#include <mutex>
#include <numeric>

#include "ops/fused/products.hpp"
#include "support/hash.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

ScheduledGraph in_its_own_order(const fusion::Graph& graph) {
  if (graph.inputs.size() + graph.outputs.size() > Signature::capacity ||
      graph.number_places.size() > 16) {
    reject("a fused function, with what its gradient saves, has at most {} tensors and 16 floats",
           Signature::capacity);
  }
  std::vector<int> inputs(graph.inputs.size()), outputs(graph.outputs.size());
  std::iota(inputs.begin(), inputs.end(), 0);
  std::iota(outputs.begin(), outputs.end(), inputs.size());
  return {graph, inputs, outputs};
}

std::size_t most_kernels(const ScheduledGraph& its) {
  return std::max(its.schedules.front().kernels.size(), its.schedules.back().kernels.size());
}

std::string signature_of(const ScheduledGraph& its) {
  const fusion::Graph& graph = its.graph;
  std::string text;
  for (const fusion::NodePtr& each : graph.inputs)
    text += formatted("input{}: {}[*, {}]\n", each->place(), name_of(each->dtype), each->width);
  for (std::size_t i = 0; i < graph.number_places.size(); ++i)
    text += formatted("number{}: float\n", i);
  for (std::size_t i = 0; i < graph.outputs.size(); ++i) {
    const fusion::Output& output = graph.outputs[i];
    text += formatted("-> output{}: {}[*, {}]", i, name_of(output.dtype), output.width());
    const char* before = "; over";
    for (const fusion::NodePtr& input : graph.inputs) {
      const auto allows = [&](const fusion::Schedule& it) {
        return it.can_overwrite(input->place(), static_cast<int>(graph.inputs.size() + i));
      };
      if (output.role == fusion::Output::Role::row && output.dtype == input->dtype &&
          output.width() == input->width && std::ranges::all_of(its.schedules, allows))
        text += formatted("{} input{}", std::exchange(before, ","), input->place());
    }
    text += '\n';
  }
  return text;
}

/// The inputs' leading dimensions, broadcast, and then its width. A sum is over all of those.
Dims output_shape(const ScheduledGraph& its, const Call& call, std::size_t place) {
  using enum fusion::Output::Role;
  const fusion::Output& output = its.graph.outputs[place - its.graph.inputs.size()];
  if (output.role == put) reject("it is a table, which may have any number of rows");
  Dims inner_first{output.width()};
  for (fusion::Slot slot = 0; output.role != sum && slot < std::ssize(its.graph.inputs); ++slot) {
    const Dims& shape = call.tensor(slot).shape();
    for (std::size_t dim = 1; dim + its.row_rank(slot) <= shape.size(); ++dim) {
      const std::int64_t size = shape[shape.size() - its.row_rank(slot) - dim];
      if (dim == inner_first.size()) inner_first.push_back(1);
      if (inner_first[dim] == 1) inner_first[dim] = size;
      if (size != 1 && size != inner_first[dim])
        reject("input{} has shape {}, which does not fit the others'", slot, to_text(shape));
    }
  }
  Dims shape;
  for (std::size_t dim = inner_first.size(); dim-- > 0;) shape.push_back(inner_first[dim]);
  return shape;
}

}  // namespace

const FusedOp& FusedOp::of(const fusion::Graph& graph) {
  std::string text = graph.text();
  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  static auto& all = *new std::map<std::string, FusedOp>;
  const std::scoped_lock lock(mutex);
  return all.try_emplace(text, graph, text, "fused_" + hex(sha256(text)).substr(0, 16))
      .first->second;
}

FusedOp::FusedOp(const fusion::Graph& graph, std::string text, std::string name)
    : scheduled(in_its_own_order(graph)),
      kernels_([this](const Spec&, int) -> const ScheduledGraph& { return scheduled; }, 1,
               most_kernels(scheduled),
               scheduled.has_products ? static_cast<int>(ProductVariant::count) : 2) {
  Op op{.name = std::move(name),
        .summary = "a fused function",
        .signature = {signature_of(scheduled), {}},
        .kernels = kernels_.all(),
        .run = [this](const Call& call,
                      const Launcher& launcher) { kernels_.launch(call, launcher); },
        .samples = {},
        .graph = std::move(text)};
  op.complete_output = [this](const Call& call, std::size_t place, Tensor& output) {
    output.shape = output_shape(scheduled, call, place);
  };
  for (const fusion::Schedule& schedule : scheduled.schedules) {
    for (const auto& [body, tiling, prologue] : schedule.kernels) {
      if (body.tensors.size() + (prologue ? prologue->body.tensors.size() : 0) >
          Signature::capacity)
        reject("a kernel has at most {} tensors; split the function in two", Signature::capacity);
      if (tiling.sums || !schedule.stored.empty())
        op.workspace = [this](const Call& call) { return scheduled.workspace(call); };
    }
  }
  op_ = &add_op(std::move(op));
}

std::vector<Program> FusedOp::programs(Arch arch) const {
  std::vector<Program> all;
  const Spec spec(*op_, {});
  for (const Spec::Variant variant : spec.variants(arch)) {
    if (variant.index == variant.kernel->variants - 1) all.push_back(spec.plan(variant, arch));
  }
  return all;
}

}  // namespace fusejit
