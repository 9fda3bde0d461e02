// rms_norm_backward and fused_add_rms_norm_backward, which share their kernels.
#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

/// The threads that share a multiprocessor, which leaves each of them 128 registers: more would
/// spill.
constexpr int resident_threads = 512;

RowTiling tiling_of(const Spec& spec) {
  return {spec.size("hidden"), spec.dtype(), {.loads = 2, .threads = resident_threads}};
}

int resident_blocks(const RowTiling& tiling) { return resident_threads / tiling.block_threads(); }

/// The most blocks, and so rows of partial sums, on any GPU: enough for 256 multiprocessors.
std::int64_t most_blocks(const RowTiling& tiling, std::int64_t rows) {
  return std::min<std::int64_t>(tiling.blocks_for(rows), 256 * resident_blocks(tiling));
}

/// How sum_partials maps columns to threads. Narrow rows leave many partial sums of few columns, so
/// there a block takes fewer columns and more rows at a time.
struct SumTiling {
  explicit SumTiling(std::int64_t hidden)
      : pack(hidden % 4 == 0 ? 4 : 1), lanes(hidden <= 8192 ? 8 : 32), groups(256 / lanes) {}

  int pack, lanes, groups;
};

/// The kernel's InputQueue.
struct Staging {
  Staging(const Spec& spec, const RowTiling& tiling, bool adds, bool aligned, Arch arch) {
    const int shift = size_shift(spec.dtype());
    if (!aligned || tiling.pack() << shift != 16) return;
    const int column_bytes =
        (1 << shift) + (adds ? 2 << size_shift(spec.dtype("residual_dtype")) : 1 << shift);
    const int stage_bytes =
        tiling.block_threads() * tiling.slice_packs() * tiling.pack() * column_bytes;
    const int blocks = resident_blocks(tiling);
    const int room = (has_large_shared_memory(arch) ? 196 << 10 : 96 << 10) / blocks;
    // Fetching past the row in hand helps only where neither other blocks nor the row's own size
    // keep memory busy. Elsewhere it is slower.
    const bool starved = blocks <= 3 && blocks * tiling.slices() * stage_bytes < 56 << 10;
    stages = std::min(tiling.slices() + (starved ? 1 : 0), room / stage_bytes);
    if (stages < tiling.slices()) stages = 0;
    shared_bytes = stages * stage_bytes;
  }

  int stages = 0, shared_bytes = 0;
};

template <bool adds>
Program plan(const Spec& spec, int aligned, Arch arch) {
  const RowTiling tiling = tiling_of(spec);
  Params constants = tiling.constants(aligned);
  const Staging staging(spec, tiling, adds, aligned != 0, arch);
  constants.insert(constants.end(), {{"resident_blocks", resident_blocks(tiling)},
                                     {"stages", staging.stages},
                                     {"shared_bytes", staging.shared_bytes},
                                     {"adds", adds}});
  if (!adds) constants.insert(constants.end(), {{"residual_dtype", spec.dtype()}, {"alpha", 1.0f}});
  return spec.program("rows/norm_backward", "norm_backward", std::move(constants));
}

Program plan_sum(const Spec& spec, int /*variant*/, Arch /*arch*/) {
  const auto [pack, lanes, groups] = SumTiling(spec.size("hidden"));
  return spec.program("rows/norm_backward", "sum_partials",
                      {{"pack", pack}, {"lanes", lanes}, {"groups", groups}});
}

const OpKernel plain_kernel{plan<false>, 2}, fused_kernel{plan<true>, 2};
const OpKernel sum_kernel{plan_sum, 1,
                          [](const Spec& spec, Arch) { return spec.flag("weight_grad"); }};

std::size_t partial_bytes(const Call& call) {
  const int hidden = call.size("hidden");
  if (call.rows() == 0 || hidden == 0) return 0;
  return most_blocks(tiling_of(call), call.rows()) * hidden * sizeof(float);
}

std::size_t workspace(const Call& call) {
  return call.flag("weight_grad") ? partial_bytes(call) : 0;
}

/// The kernel's `NormRows`.
struct RowsArgument {
  RowArgument dx, dresidual, dy, x, dsum;
};

/// The kernel's `SumsTarget`.
struct SumsArgument {
  RowArgument dweight;
  const void* partials;
};

template <bool adds>
[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const Operand absent = std::nullopt;
  const Operand &dy = call["dy"], &weight = call["weight"], &dx = call["dx"],
                &dweight = call["dweight"];
  const Operand& x = adds ? call["residual_out"] : call["x"];
  const Operand& dsum = adds ? call["dresidual_out"] : absent;
  const Operand& dresidual = adds ? call["dresidual"] : absent;
  const void* partials = dweight.present() ? call.workspace() : nullptr;
  std::int64_t blocks = 0;
  if (call.rows() > 0) {
    const RowTiling tiling = tiling_of(call);
    blocks = std::min<std::int64_t>(most_blocks(tiling, call.rows()),
                                    launcher.device().multiprocessors * resident_blocks(tiling));
    const bool aligned = tiling.is_aligned(x, dy, dsum, weight, dx, dresidual, dweight);
    const bool is_lone_block = tiling.blocks_for(call.rows()) == 1;
    SumsArgument sums{dweight, partials};
    if (!is_lone_block) sums.dweight.data = nullptr;
    const Staging staging(call, tiling, adds, aligned, launcher.device().arch);
    launcher.launch(
        adds ? fused_kernel : plain_kernel, aligned, {blocks, tiling.block(), staging.shared_bytes},
        RowsArgument{dx, dresidual, dy, x, dsum}, RowArgument(weight), sums,
        map_rows(dx, dresidual.present() ? dresidual : dx, dy, x, dsum.present() ? dsum : x));
    if (is_lone_block) return;
  }
  if (!dweight.present()) return;
  const auto [pack, lanes, groups] = SumTiling(call.size("hidden"));
  launcher.launch(sum_kernel, 0, {divide_up(call.size("hidden"), pack * lanes), {lanes, groups}},
                  RowArgument(dweight), partials, static_cast<int>(blocks));
}

template <void (*settle_forward)(Spec&)>
void settle(Spec& spec) {
  settle_forward(spec);
  if (!spec.flag("weight")) spec.set("weight_grad", false);
}

const Variable weight_grad{"weight_grad", "weight", "whether dweight is wanted"};

const Op& plain = add_op({
    .name = "rms_norm_backward",
    .summary = "the gradients of rms_norm's x and weight",
    .signature = {R"(
        dy: like x
        x: dtype[..., hidden]
        weight?: weight_dtype[hidden]
        eps: float
        weight_offset: float
        weight_grad: bool
        -> dx: like x; over dy, x
        -> dweight?: like weight; if weight_grad)",
                  norm_params({weight_grad})},
    .settle = settle<settle_norm>,
    .kernels = {&plain_kernel, &sum_kernel},
    .run = run<false>,
    .workspace = workspace,
    .samples = {"hidden=128,4096,18944 dtype=bf16",
                "hidden=111,1048576 dtype=fp16 weight_dtype=fp32 weight_offset=1",
                "hidden=1,4098 dtype=fp32 weight_grad=false", "hidden=768 dtype=bf16 weight=false"},
});

const Op& fused = add_op({
    .name = "fused_add_rms_norm_backward",
    .summary = "the gradients of fused_add_rms_norm's x, residual and weight",
    .signature = {R"(
        dy: dtype[..., hidden]
        dresidual_out?: residual_dtype[..., hidden]
        residual_out: residual_dtype[..., hidden]
        weight?: weight_dtype[hidden]
        eps: float
        alpha: float
        weight_offset: float
        residual_grad: bool
        weight_grad: bool
        -> dx: like dy; over dy, dresidual_out, residual_out
        -> dresidual?: like residual_out; if residual_grad; over dy, dresidual_out, residual_out
        -> dweight?: like weight; if weight_grad)",
                  add_norm_params({weight_grad})},
    .settle = settle<settle_add_norm>,
    .kernels = {&fused_kernel, &sum_kernel},
    .run = run<true>,
    .workspace = workspace,
    .samples = {"hidden=4096,16384 dtype=bf16",
                "hidden=8192 dtype=fp16 residual_dtype=fp32 weight_dtype=fp32 alpha=0.5"},
});

}  // namespace

std::size_t rms_norm_backward_workspace(const ConstTensor& x) {
  return partial_bytes(Call::of_shapes(plain, std::nullopt, x));
}

std::size_t fused_add_rms_norm_backward_workspace(const ConstTensor& dy) {
  return partial_bytes(Call::of_shapes(fused, dy));
}

void rms_norm_backward(const Engine& engine, Stream stream, const Tensor& dx,
                       const std::optional<Tensor>& dweight, const ConstTensor& dy,
                       const ConstTensor& x, const std::optional<ConstTensor>& weight,
                       Workspace workspace, const RmsNormOptions& options) {
  Call(plain, dy, x, weight, options.eps, options.weight_offset, dx, dweight)
      .run(engine, stream, workspace);
}

void fused_add_rms_norm_backward(const Engine& engine, Stream stream, const Tensor& dx,
                                 const std::optional<Tensor>& dresidual,
                                 const std::optional<Tensor>& dweight, const ConstTensor& dy,
                                 const std::optional<ConstTensor>& dresidual_out,
                                 const ConstTensor& residual_out,
                                 const std::optional<ConstTensor>& weight, Workspace workspace,
                                 const FusedAddRmsNormOptions& options) {
  Call(fused, dy, dresidual_out, residual_out, weight, options.eps, options.alpha,
       options.weight_offset, dx, dresidual, dweight)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
