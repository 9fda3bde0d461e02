#include "ops/fused/fused_op.hpp"

#include <mutex>

#include "support/hash.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {

using fusion::TiledBody;

const FusedOp& FusedOp::of(const fusion::Graph& graph) {
  std::string text = graph.text();
  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  static auto& all = *new std::map<std::string, FusedOp>;
  const std::scoped_lock lock(mutex);
  return all.try_emplace(text, graph, text, "fused_" + hex(sha256(text)).substr(0, 16))
      .first->second;
}

FusedOp::FusedOp(const fusion::Graph& its, std::string text, std::string name) : graph(its) {
  if (graph.inputs.size() + graph.outputs.size() > Signature::capacity ||
      graph.number_places.size() > 16) {
    reject("a fused function, with what its gradient saves, has at most {} tensors and 16 floats",
           Signature::capacity);
  }
  const auto uses_cluster = [](const TiledBody& kernel) { return kernel.tiling.cluster > 1; };
  if (std::ranges::any_of(plans_.emplace_back(graph, true).schedule.kernels, uses_cluster))
    plans_.emplace_back(graph, false);

  Op op{.name = std::move(name),
        .summary = "a fused function",
        .signature = {signature_text(), {}},
        .kernels = {},
        .run = [this](const Call& call,
                      const Launcher& launcher) { launch_fused(*this, call, launcher); },
        .samples = {},
        .graph = std::move(text)};
  bool sums = false, stores = false;
  for (Plan& plan : plans_) {
    for (const TiledBody& kernel : plan.schedule.kernels) {
      if (kernel.body.tensors.size() > Signature::capacity)
        reject("a kernel has at most {} tensors; split the function in two", Signature::capacity);
      op.kernels.push_back(&plan.kernels.emplace_back(
          OpKernel{[this, &kernel](const Spec&, int aligned, Arch) {
                     return program_of(kernel, aligned != 0);
                   },
                   2, [this, &plan](const Spec&, Arch arch) { return &plan_for(arch) == &plan; }}));
      sums |= kernel.tiling.sums;
    }
    stores |= !plan.schedule.stored.empty();
  }
  sums_kernel.plan = [](const Spec& spec, int /*variant*/, Arch /*arch*/) {
    return spec.program("fused/sums", "add_fused_sums", {{"threads", sums_threads}});
  };
  if (sums) op.kernels.push_back(&sums_kernel);
  if (sums || stores)
    op.workspace = [this](const Call& call) { return fused_workspace(*this, call); };
  op_ = &add_op(std::move(op));
}

std::string FusedOp::signature_text() {
  std::string text;
  fusion::Slot slot = 0;
  const auto add = [&](const std::string& name, DType dtype, bool is_table, std::int64_t width) {
    text += formatted("{}: {}[*, {}]\n", name, name_of(dtype), width);
    if (is_table) tables_ |= set_of(slot);
    ++slot;
  };
  for (const fusion::NodePtr& each : graph.inputs)
    add(formatted("input{}", each->place()), each->dtype, !each->operands.empty(), each->width);
  for (std::size_t i = 0; i < graph.number_places.size(); ++i)
    text += formatted("number{}: float\n", i);
  for (int i = 0; const fusion::Output& each : graph.outputs)
    add(formatted("-> output{}", i++), each.dtype, each.index != nullptr, each.width());
  return text;
}

Program FusedOp::program_of(const TiledBody& kernel, bool is_aligned) const {
  const fusion::Tiling& tiling = kernel.tiling;
  const std::string comment = "// " + replace_all(trim(op_->graph), "\n", "\n// ") + "\n\n";
  return generated_program(
      op_->name, comment + source_of(kernel, op_->name, graph.number_places.size()), "fused/kernel",
      op_->name,
      {{"row_threads", tiling.row_threads},
       {"block_rows", tiling.block_rows},
       {"cluster", tiling.cluster},
       {"stages", kernel.body.last_stage() + 1},
       {"pieces", kernel.body.groups * tiling.tiles},
       {"tile_packs", tiling.tiles > 1 ? tiling.row_threads * tiling.steps : 0},
       {"aligned", is_aligned}});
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
