#include "ops/core/chunks.hpp"

namespace fusejit::chunks {

Tiling::Tiling(const Spec& spec, int head_size, int state_size, bool solves)
    : head_size(head_size),
      state_size(state_size),
      solves(solves),
      head_slices(divide_up(head_size, tile_size)),
      panels(divide_up(state_size, tile_size)),
      part_panels(panels % 2 == 0 && spec.dtype() != DType::fp32 ? 2 : 1),
      parts(panels / part_panels),
      tile_bytes(tile_elements << size_shift(spec.dtype())) {
  constexpr int sizes[2][2]{{sizeof(Steps<float, false>), sizeof(Steps<float, true>)},
                            {sizeof(Steps<double, false>), sizeof(Steps<double, true>)}};
  steps_bytes = sizes[spec.dtype() == DType::fp32][solves];
}

Program Tiling::program(const Spec& spec, const char* file, const char* entry,
                        Params constants) const {
  constants.insert(constants.end(), {{"solves", solves},
                                     {"head_slices", head_slices},
                                     {"panels", panels},
                                     {"part_panels", part_panels},
                                     {"parts", parts},
                                     {"threads", block_threads}});
  // The delta rule's parameters have other names.
  if (solves)
    constants.insert(constants.end(), {{"head_size", head_size}, {"state_size", state_size}});
  return spec.program(file, entry, std::move(constants));
}

Sizes::Sizes(const Call& call, const Tiling& tiling, int groups)
    : Tiling(tiling),
      batch(call.size("batch")),
      length(call.size("length")),
      heads(call.size("heads")),
      groups(groups),
      is_packed(call.flag("cu_seqlens")),
      sequences(is_packed ? call.size("offsets") + 1 : call.size("batch")),
      for_kernels{view_of(call["cu_seqlens"]), sequences, length} {}

void check_sequences(const Call& call) {
  const int batch = call.size("batch");
  if (call.flag("cu_seqlens") && batch != 1)
    reject("with cu_seqlens the batch must be 1, but it is {}", batch);
  if (call.flag("cu_seqlens") && call.size("offsets") == 0)
    reject("cu_seqlens is empty; it needs one more element than there are sequences");
  if (std::int64_t{batch} * call.size("length") + call.size("offsets") > max_size)
    reject("the batch may have at most {} steps in all", max_size);
}

bool wants_copy(const Call& call, const Operand& input) {
  const bool is_tiled = input.shape().size() == 4 && input.shape()[1] == call.size("length") &&
                        input.dtype() == call.dtype();
  return is_tiled && !input.empty() && input.shape()[3] > 1 && input.last_stride() != 1;
}

RowsView rows_of(const Operand& tensor) {
  const int packet = 16 >> size_shift(tensor.dtype());
  return {view_of(tensor),
          !tensor.empty() && tensor.shape()[3] % packet == 0 && tensor.has_aligned_rows(packet)};
}

RowsView rows_in(void* room, const Sizes& sizes, int heads, int first_head) {
  const int element_bytes = sizes.tile_bytes / tile_elements;
  const std::int64_t head = std::int64_t{sizes.head_slices} * tile_size, step = heads * head;
  const auto origin = std::bit_cast<std::uintptr_t>(room) - first_head * head * element_bytes;
  return {{std::bit_cast<void*>(origin), {sizes.length * step, step, head, 1}, {}},
          sizes.head_size * element_bytes % 16 == 0};
}

int Stages::bytes(int stages) const {
  return (tiles + stages * stage_tiles) * tiling.tile_bytes +
         divide_up(stages * tiling.steps_bytes + more_bytes, 1024) * 1024;
}

int Stages::count(Arch arch) const {
  int stages = most;
  while (stages > 1 && bytes(stages) > (has_large_shared_memory(arch) ? 227 : 99) << 10) --stages;
  return stages;
}

Stages scan_stages(const Tiling& tiling, ScanKind kind) {
  return {.tiling = tiling,
          .tiles = kind.outputs + kind.mixes,
          .stage_tiles = 1 + (1 + kind.mixes) * tiling.part_panels + (kind.gate || tiling.solves),
          .most = kind.mixes ? 3 : 5,  // Otherwise a chunk is over sooner than memory answers.
          .scan = kind};
}

StagedKernel::StagedKernel(const char* file, const char* entry,
                           std::function<Stages(const Spec&)> stages, const Condition& is_used)
    : stages_(std::move(stages)) {
  const auto plan = [=, stages = stages_](const Spec& spec, int /*variant*/, Arch arch) {
    const Stages its = stages(spec);
    Params constants{{"stages", its.count(arch)}, {"shared_bytes", its.bytes(its.count(arch))}};
    if (const auto& kind = its.scan) {
      constants.insert(constants.end(), {{"outputs", kind->outputs},
                                         {"mixes", kind->mixes},
                                         {"gate", kind->gate},
                                         {"checkpoints", kind->checkpoints},
                                         {"summarises", !kind->outputs && !kind->checkpoints},
                                         {"reverse", kind->reverse}});
    }
    return its.tiling.program(spec, file, entry, std::move(constants));
  };
  const auto is_used_if = [&](bool wgmma) {
    return [=](const Spec& spec, Arch arch) {
      return (arch.number == 90 && spec.dtype() != DType::fp32) == wgmma &&
             (!is_used || is_used(spec));
    };
  };
  hopper = {.plan = plan, .is_used = is_used_if(true), .only_on = 90};
  portable = {.plan = plan, .is_used = is_used_if(false)};
}

std::vector<const OpKernel*> with_kernels(std::initializer_list<const StagedKernel*> staged,
                                          std::vector<const OpKernel*> others) {
  for (const StagedKernel* kernel : staged)
    others.insert(others.begin(), {&kernel->hopper, &kernel->portable});
  return others;
}

}  // namespace fusejit::chunks
