// The checks and the launches that both passes of Mamba-2's scan make.
#include "ops/ssd/ssd.hpp"

namespace fusejit::ssd_op {
namespace {

const OpKernel& steps_kernel() {
  static const OpKernel kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
    return program(spec, "ssd/steps", "ssd_steps");
  }};
  return kernel;
}

const StagedKernel& summaries_kernel() {
  static const StagedKernel kernel = scan_kernel({});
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

}  // namespace

void check(Call& call) {
  check_sequences(call);
  const int heads = call.size("heads"), groups = call.size("groups");
  if (groups < 1 || heads % groups != 0)
    reject("{} heads cannot be divided into {} groups", heads, groups);
  if (const float least = call.real_option(1), most = call.real_option(2); !(least <= most))
    reject("dt's limits are {} and {}; the first must not be above the second", least, most);
}

StagedKernel scan_kernel(ScanKind kind, const Condition& is_used) {
  const auto stages = [kind](const Spec& spec) {
    ScanKind its = kind;
    its.mixes = kind.outputs;
    its.gate = kind.outputs && !kind.checkpoints && spec.flag("z");
    return scan_stages(tiling_of(spec), its);
  };
  return {"ssd/scan", "ssd_scan", stages, is_used};
}

std::vector<const OpKernel*> all_kernels(std::initializer_list<const StagedKernel*> of_tiles,
                                         std::vector<const OpKernel*> others) {
  others.insert(others.begin(), {&steps_kernel(), &join_kernel()});
  return with_kernels(of_tiles, with_kernels({&summaries_kernel()}, std::move(others)));
}

Scan::Scan(const Call& call, int heads, int multiprocessors, WorkspaceLayout& layout)
    : call_(call),
      sizes_(sizes_of(call)),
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
          sizes_.for_kernels,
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

ChunkScanArgs Scan::arguments(int first_head, int heads) const {
  return {.x = rows_of(call_["x"]),
          .B = rows_of(call_["B"]),
          .C = rows_of(call_["C"]),
          .z = rows_of(call_["z"]),
          .out = {},
          .D = view_of(call_["D"]),
          .first_state = view_of(call_["initial_state"]),
          .last_state = {},
          .sequences = sizes_.for_kernels,
          .steps = steps_,
          .inverses = nullptr,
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

void Scan::launch(const Launcher& launcher, const StagedKernel& kernel,
                  const ChunkScanArgs& args) const {
  const std::int64_t blocks = sizes_.slots(span_) * args.slices;
  if (span_ < sizes_.length) {
    summaries_kernel().launch(call_, launcher, blocks, args);
    const Dim3 grid{std::int64_t{sizes_.sequences} * args.slices,
                    sizes_.panels * tile_elements / 4 / block_threads};
    launcher.launch(join_kernel(), 0, {grid, block_threads}, args);
  }
  kernel.launch(call_, launcher, blocks, args);
}

}  // namespace fusejit::ssd_op
