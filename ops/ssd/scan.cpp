// The checks and the launches that both passes of Mamba-2's scan make.
#include "ops/ssd/ssd.hpp"

namespace fusejit::ssd_op {
namespace {

/// The shared memory of templates/ssd/scan.cuh.
struct ScanTiling : Tiling {
  ScanTiling(const Spec& spec, ScanKind kind, Arch arch)
      : Tiling(spec), outputs(kind.outputs), gate(outputs && !kind.checkpoints && spec.flag("z")) {
    // Without outputs a chunk is over sooner than memory answers, so more are under way.
    for (stages = outputs ? 3 : 5; stages > 1 && bytes() > shared_room(arch);) --stages;
  }

  int bytes() const {
    return shared_bytes(
        outputs ? stages * (1 + 2 * part_panels + gate) + 2 : stages * (1 + part_panels), stages);
  }

  bool outputs, gate;
  int stages = 1;
};

auto scan_plan(ScanKind kind) {
  return [=](const Spec& spec, int /*variant*/, Arch arch) {
    const ScanTiling tiling(spec, kind, arch);
    return program(spec, "ssd/scan", "ssd_scan",
                   {{"checkpoints", kind.checkpoints},
                    {"summarises", !kind.outputs && !kind.checkpoints},
                    {"reverse", kind.reverse},
                    {"outputs", kind.outputs},
                    {"gate", tiling.gate},
                    {"stages", tiling.stages},
                    {"shared_bytes", tiling.bytes()}});
  };
}

const OpKernel& steps_kernel() {
  static const OpKernel kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
    return program(spec, "ssd/steps", "ssd_steps");
  }};
  return kernel;
}

const ScanKernel& summaries_kernel() {
  static const ScanKernel kernel({});
  return kernel;
}

const OpKernel& join_kernel() {
  static const OpKernel kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
    return program(spec, "ssd/join_summaries", "join_summaries");
  }};
  return kernel;
}

/// The steps of a segment. A packed row is cut as if it were one sequence, since it may be.
int span_for(const Sizes& sizes, int heads, int multiprocessors) {
  const int chunks = std::max(divide_up(sizes.length, tile_size), 1);
  const std::int64_t blocks = std::max<std::int64_t>(sizes.batch * heads * sizes.head_slices, 1);
  const auto segments = static_cast<int>(
      std::min<std::int64_t>(std::min(multiprocessors, most_multiprocessors) / blocks, chunks / 2));
  // In the time of a chunk's scan, its summary adds 0.6, and the two further launches take 8.
  const bool pays = segments > 1 && 1.6 * chunks / segments + 8 < chunks;
  return (pays ? divide_up(chunks, segments) : chunks) * tile_size;
}

bool has_wgmma(const Spec& spec, Arch arch) {
  return arch.number == 90 && spec.dtype() != DType::fp32;
}

}  // namespace

void check(Call& call) {
  const int batch = call.size("batch"), heads = call.size("heads"), groups = call.size("groups");
  if (groups < 1 || heads % groups != 0)
    reject("{} heads cannot be divided into {} groups", heads, groups);
  if (call.flag("cu_seqlens") && batch != 1)
    reject("with cu_seqlens the batch must be 1, but it is {}", batch);
  if (call.flag("cu_seqlens") && call.size("offsets") == 0)
    reject("cu_seqlens is empty; it needs one more element than there are sequences");
  if (std::int64_t{batch} * call.size("length") + call.size("offsets") > max_size)
    reject("x may have at most {} steps in all", max_size);
  if (const float least = call.real_option(1), most = call.real_option(2); !(least <= most))
    reject("dt's limits are {} and {}; the first must not be above the second", least, most);
}

bool wants_copy(const Call& call, const Operand& input) {
  const bool is_tiled = input.shape().size() == 4 && input.shape()[1] == call.size("length") &&
                        input.dtype() == call.dtype();
  return is_tiled && !input.empty() && input.shape()[3] > 1 && input.last_stride() != 1;
}

Sizes::Sizes(const Call& call)
    : Tiling(call),
      batch(call.size("batch")),
      length(call.size("length")),
      heads(call.size("heads")),
      groups(call.size("groups")),
      is_packed(call.flag("cu_seqlens")),
      sequences(is_packed ? call.size("offsets") + 1 : call.size("batch")) {}

Program program(const Spec& spec, const char* file, const char* entry, Params constants) {
  const Tiling tiling(spec);
  constants.insert(constants.end(), {{"head_slices", tiling.head_slices},
                                     {"panels", tiling.panels},
                                     {"part_panels", tiling.part_panels},
                                     {"parts", tiling.parts},
                                     {"threads", block_threads}});
  return spec.program(file, entry, std::move(constants));
}

RowsView rows_of(const Operand& tensor) {
  const int packet = 16 >> size_shift(tensor.dtype());
  return {view_of(tensor),
          !tensor.empty() && tensor.shape()[3] % packet == 0 && tensor.has_aligned_rows(packet)};
}

TileKernel::TileKernel(const decltype(OpKernel::plan)& plan, Gate used_with) {
  const auto is_used_if = [used_with](bool wgmma) {
    return [=](const Spec& spec, Arch arch) {
      return has_wgmma(spec, arch) == wgmma &&
             used_with != (spec.flag("z") ? Gate::absent : Gate::present);
    };
  };
  hopper = {.plan = plan, .is_used = is_used_if(true), .only_on = 90};
  portable = {.plan = plan, .is_used = is_used_if(false)};
}

const OpKernel& TileKernel::on(const Spec& spec, Arch arch) const {
  return has_wgmma(spec, arch) ? hopper : portable;
}

ScanKernel::ScanKernel(ScanKind kind, Gate used_with)
    : TileKernel(scan_plan(kind), used_with), kind(kind) {}

std::vector<const OpKernel*> all_kernels(std::initializer_list<const TileKernel*> of_tiles,
                                         std::vector<const OpKernel*> others) {
  others.insert(others.begin(), {&summaries_kernel().hopper, &summaries_kernel().portable,
                                 &steps_kernel(), &join_kernel()});
  for (const TileKernel* kernel : of_tiles)
    others.insert(others.begin(), {&kernel->hopper, &kernel->portable});
  return others;
}

Scan::Scan(const Call& call, int heads, int multiprocessors, WorkspaceLayout& layout)
    : call_(call),
      sizes_(call),
      span_(span_for(sizes_, heads, multiprocessors)),
      steps_(layout.take(sizes_.slots() * sizes_.heads * sizes_.steps_bytes)) {
  const std::int64_t count =
      span_ < sizes_.length ? sizes_.cuts(span_) * heads * sizes_.head_slices : 0;
  summaries_ = layout.take<float>(count * sizes_.panels * tile_elements);
  decays_ = layout.take<float>(count);
}

SsdStepsArgs Scan::steps_arguments() const {
  return {view_of(call_["dt"]),
          view_of(call_["A"]),
          view_of(call_["dt_bias"]),
          view_of(call_["seq_idx"]),
          {view_of(call_["cu_seqlens"]), sizes_.sequences, sizes_.length},
          steps_,
          sizes_.heads,
          call_.real_option(1),
          call_.real_option(2),
          call_.flag("dt_softplus")};
}

void Scan::find_steps(const Launcher& launcher) const {
  const Dim3 grid{sizes_.slots(), divide_up(sizes_.heads, block_warps)};
  launcher.launch(steps_kernel(), 0, {grid, block_threads}, steps_arguments());
}

SsdScanArgs Scan::arguments(int first_head, int heads) const {
  return {.x = rows_of(call_["x"]),
          .B = rows_of(call_["B"]),
          .C = rows_of(call_["C"]),
          .z = rows_of(call_["z"]),
          .out = {},
          .D = view_of(call_["D"]),
          .first_state = view_of(call_["initial_state"]),
          .last_state = {},
          .sequences = {view_of(call_["cu_seqlens"]), sizes_.sequences, sizes_.length},
          .steps = steps_,
          .checkpoints = nullptr,
          .summaries = summaries_,
          .decays = decays_,
          .heads = sizes_.heads,
          .group_heads = sizes_.heads / sizes_.groups,
          .first_head = first_head,
          .slices = heads * sizes_.head_slices,
          .span = span_,
          .reverse = false};
}

void Scan::launch(const Launcher& launcher, const ScanKernel& kernel,
                  const SsdScanArgs& args) const {
  const Arch arch = launcher.device().arch;
  const auto scan = [&](const ScanKernel& its) {
    const ScanTiling tiling(call_, its.kind, arch);
    launcher.launch(its.on(call_, arch), 0,
                    {sizes_.slots(span_) * args.slices, block_threads, tiling.bytes()}, args);
  };
  if (span_ < sizes_.length) {
    scan(summaries_kernel());
    const Dim3 grid{std::int64_t{sizes_.sequences} * args.slices,
                    sizes_.panels * tile_elements / 4 / block_threads};
    launcher.launch(join_kernel(), 0, {grid, block_threads}, args);
  }
  scan(kernel);
}

}  // namespace fusejit::ssd_op
