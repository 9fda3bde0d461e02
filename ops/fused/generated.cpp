#include "ops/fused/generated.hpp"

#include <ranges>

#include "ops/fused/products.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

using fusion::TiledBody;

/// A fused function has no parameters, but listings should say which type its kernels are for.
Program labelled(Program program, const fusion::Graph& graph) {
  program.from_graph = program.params.empty();
  for (const DType dtype : {DType::bf16, DType::fp16, DType::fp32}) {
    if (program.params.empty() && std::ranges::count(graph.inputs, dtype, &fusion::Node::dtype) > 0)
      program.params = {{"dtype", dtype}};
  }
  return program;
}

Program program_of(const Spec& spec, const fusion::Graph& graph, const TiledBody& kernel,
                   int variant, Arch arch) {
  const fusion::Tiling& tiling = kernel.prologue ? kernel.prologue->tiling : kernel.tiling;
  const std::string& name = spec.op().name;
  const std::string comment = "// " + replace_all(trim(graph.text()), "\n", "\n// ") + "\n\n";
  const bool is_roomy = has_large_shared_memory(arch) || kernel.has_products();
  Params constants{{"row_threads", tiling.row_threads},
                   {"block_rows", tiling.block_rows},
                   {"cluster", tiling.cluster},
                   {"resident_blocks", tiling.resident_blocks_for(is_roomy)},
                   {"stages", tiling.stages},
                   {"pieces", kernel.body.groups * tiling.tiles},
                   {"tile_packs", tiling.tiles > 1 ? tiling.row_threads * tiling.steps : 0},
                   {"aligned", variant != 0 && can_be_aligned(kernel)}};
  if (kernel.has_products()) {
    std::ranges::move(product_constants(kernel, static_cast<ProductVariant>(variant)),
                      std::back_inserter(constants));
  }
  return with_generated_source(labelled(spec.program(template_of(kernel), name, constants), graph),
                               comment + source_of(kernel, name, graph.number_places.size()));
}

}  // namespace

ScheduledGraph::ScheduledGraph(fusion::Graph its, std::vector<int> inputs,
                               const std::vector<int>& outputs)
    : graph(std::move(its)), places(std::move(inputs)), has_products(graph.has_products()) {
  const auto uses_cluster = [](const TiledBody& kernel) { return kernel.tiling.cluster > 1; };
  if (std::ranges::any_of(schedules.emplace_back(graph, true).kernels, uses_cluster))
    schedules.emplace_back(graph, false);
  places.insert(places.end(), outputs.begin(), outputs.end());
  fusion::Slot slot = 0;
  for (const fusion::NodePtr& each : graph.inputs) tables |= Set{!each->operands.empty()} << slot++;
  for (const fusion::Output& each : graph.outputs) tables |= Set{each.index != nullptr} << slot++;
}

GeneratedKernels::GeneratedKernels(Definition definition, int forms, std::size_t most_kernels,
                                   int variants)
    : definition_(std::move(definition)), kernels_(forms) {
  for (int form = 0; form < forms; ++form) {
    for (std::size_t i = 0; i < most_kernels; ++i) {
      const auto plan = [=, this](const Spec& spec, int variant, Arch arch) {
        const ScheduledGraph& its = definition_(spec, form);
        return program_of(spec, its.graph, its.schedule_for(arch).kernels.at(i), variant, arch);
      };
      const auto is_used = [=, this](const Spec& spec, Arch arch) {
        return i < definition_(spec, form).schedule_for(arch).kernels.size();
      };
      kernels_[form].push_back({plan, variants, is_used});
    }
  }
  sums_kernel_.plan = [this](const Spec& spec, int /*variant*/, Arch /*arch*/) {
    return labelled(spec.program("fused/sums", "add_fused_sums", {{"threads", sums_threads}}),
                    definition_(spec, 0).graph);
  };
  sums_kernel_.is_used = [this](const Spec& spec, Arch /*arch*/) {
    return std::ranges::count(definition_(spec, 0).graph.outputs, fusion::Output::Role::sum,
                              &fusion::Output::role) > 0;
  };
}

std::vector<const OpKernel*> GeneratedKernels::all() const {
  std::vector<const OpKernel*> found;
  for (const OpKernel& kernel : std::views::join(kernels_)) found.push_back(&kernel);
  found.push_back(&sums_kernel_);
  return found;
}

}  // namespace fusejit
