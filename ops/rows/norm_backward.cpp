// rms_norm_backward and fused_add_rms_norm_backward, which share their kernels.
#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

constexpr const char* plain_name = "rms_norm_backward";
constexpr const char* fused_name = "fused_add_rms_norm_backward";

/// The threads that share a multiprocessor, which leaves each of them 128 registers: more would
/// spill.
constexpr int resident_threads = 512;

RowTiling tiling_of(std::int64_t hidden, DType dtype) {
  return {hidden, dtype, {.loads = 2, .threads = resident_threads}};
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
  /// Architectures that share cubins get the same answer.
  Staging(const AddNormSpec& spec, const RowTiling& tiling, Arch arch) {
    const int shift = size_shift(spec.dtype);
    if (!spec.aligned || tiling.pack() << shift != 16) return;
    const int column_bytes =
        (1 << shift) + ((spec.adds ? 2 : 1) << size_shift(spec.residual_dtype));
    const int stage_bytes =
        tiling.block_threads() * tiling.slice_packs() * tiling.pack() * column_bytes;
    const bool has_large_shared = arch.number / 10 == 9 || arch.number / 10 == 10;
    const int blocks = resident_blocks(tiling);
    const int room = (has_large_shared ? 196 << 10 : 96 << 10) / blocks;
    // Fetching past the row in hand helps only where neither other blocks nor the row's own size
    // keep memory busy. Elsewhere it is slower.
    const bool starved = blocks <= 3 && blocks * tiling.slices() * stage_bytes < 56 << 10;
    stages = std::min(tiling.slices() + (starved ? 1 : 0), room / stage_bytes);
    if (stages < tiling.slices()) stages = 0;
    shared_bytes = static_cast<std::size_t>(stages) * static_cast<std::size_t>(stage_bytes);
  }

  int stages = 0;
  std::size_t shared_bytes = 0;
};

Program program(const AddNormSpec& spec, const char* kernel, Params variant) {
  const Params last{{"weight_grad", spec.weight_grad}};
  return builtin_program(spec.adds ? fused_name : plain_name, "rows/norm_backward", kernel,
                         spec.adds ? spec.add_params(last) : spec.params(last), std::move(variant));
}

Program plan(const AddNormSpec& spec, Arch arch) {
  const RowTiling tiling = tiling_of(spec.hidden, spec.dtype);
  Params variant = tiling.constants(spec.aligned);
  const Staging staging(spec, tiling, arch);
  variant.insert(variant.end(), {{"resident_blocks", resident_blocks(tiling)},
                                 {"stages", staging.stages},
                                 {"shared_bytes", staging.shared_bytes},
                                 {"adds", spec.adds}});
  if (!spec.adds) variant.insert(variant.end(), {{"residual_dtype", spec.dtype}, {"alpha", 1.0f}});
  return program(spec, "norm_backward", std::move(variant));
}

Program plan_sum(const AddNormSpec& spec, Arch /*arch*/) {
  const auto [pack, lanes, groups] = SumTiling(spec.hidden);
  return program(spec, "sum_partials", {{"pack", pack}, {"lanes", lanes}, {"groups", groups}});
}

AddNormSpec without_add(const NormSpec& norm) {
  AddNormSpec spec(plain_name, norm, norm.dtype, 1);
  spec.adds = false;
  return spec;
}

std::vector<Program> variants(AddNormSpec spec, const Params& params, Arch arch) {
  spec.weight_grad = spec.weight && get<bool>(params, "weight_grad");
  std::vector<Program> programs = both_alignments(spec, plan, arch);
  if (spec.weight_grad) programs.push_back(plan_sum(spec, arch));
  return programs;
}

std::vector<Program> plain_variants(const Params& params, Arch arch) {
  return variants(without_add(NormSpec::from(plain_name, params)), params, arch);
}

std::vector<Program> fused_variants(const Params& params, Arch arch) {
  return variants(AddNormSpec::from(fused_name, params), params, arch);
}

constexpr OpParam weight_grad{"weight_grad", OpParam::Type::boolean, "weight",
                              "whether dweight is wanted"};
constexpr auto plain_parameters = norm_parameters(weight_grad);
constexpr auto fused_parameters = add_norm_parameters(weight_grad);

constexpr std::array<std::string_view, 4> plain_samples{
    "hidden=128,4096,18944 dtype=bf16",
    "hidden=111,1048576 dtype=fp16 weight_dtype=fp32 weight_offset=1",
    "hidden=1,4098 dtype=fp32 weight_grad=false",
    "hidden=768 dtype=bf16 weight=false",
};

constexpr std::array<std::string_view, 2> fused_samples{
    "hidden=4096,16384 dtype=bf16",
    "hidden=8192 dtype=fp16 residual_dtype=fp32 weight_dtype=fp32 alpha=0.5",
};

std::size_t workspace_bytes(const char* op, const ConstTensor& dy) {
  const std::int64_t rows = count_rows(op, dy.shape);
  const NormSpec spec(op, dy.shape.back(), dy.dtype, std::nullopt, 0, 0);
  if (rows == 0 || spec.hidden == 0) return 0;
  return static_cast<std::size_t>(most_blocks(tiling_of(spec.hidden, dy.dtype), rows) *
                                  spec.hidden) *
         sizeof(float);
}

/// For a plain norm, dresidual and dsum are absent.
struct Operands {
  Operand x, dy, dsum, weight, dx, dresidual, dweight, workspace;

  void check(const AddNormSpec& spec) const {
    for (const Operand* operand : {&dy, &dx}) operand->expect_like(spec.dtype, x.shape());
    for (const Operand* operand : {&dsum, &dresidual})
      operand->expect_like(spec.residual_dtype, x.shape());
    weight.expect_shape({spec.hidden});
    dweight.expect_like(spec.weight_dtype, {spec.hidden});
    dweight.expect_distinct_elements();
    for (const Operand* written : {&dx, &dresidual}) {
      written->expect_writable_over(dy, x, dsum);
      written->expect_apart_from(weight);
    }
    dx.expect_apart_from(dresidual);
    for (const Operand* operand : {&x, &dy, &dsum, &weight, &dx, &dresidual}) {
      dweight.expect_apart_from(*operand);
      workspace.expect_apart_from(*operand);
    }
    workspace.expect_apart_from(dweight);
  }
};

/// The kernel's `NormRows`.
struct RowsArgument {
  RowArgument dx, dresidual, dy, x, dsum;
};

/// The kernel's `SumsTarget`.
struct SumsArgument {
  RowArgument dweight;
  const void* partials;
};

[[gnu::flatten]] void run(const char* op, const Engine& engine, Stream stream, AddNormSpec spec,
                          const Operands& operands) {
  const auto& [x, dy, dsum, weight, dx, dresidual, dweight, workspace] = operands;
  spec.weight_grad = dweight.present();
  if (spec.weight_grad && !spec.weight) reject("{}: there is a dweight but no weight", op);
  operands.check(spec);
  const int device = Operand::common_device(x, dy, dsum, weight, dx, dresidual, dweight);
  if (x.empty() && dweight.empty()) return;

  const OpLauncher launcher(engine, stream, device);
  std::int64_t blocks = 0;
  if (!x.empty()) {
    const RowTiling tiling = tiling_of(spec.hidden, spec.dtype);
    const auto map =
        map_rows(dx, dresidual.present() ? dresidual : dx, dy, x, dsum.present() ? dsum : x);
    blocks = std::min<std::int64_t>(most_blocks(tiling, map.rows),
                                    launcher.device().multiprocessors * resident_blocks(tiling));
    AddNormSpec laid_out = spec;
    laid_out.aligned = tiling.is_aligned(x, dy, dsum, weight, dx, dresidual, dweight);
    const bool is_lone_block = tiling.blocks_for(map.rows) == 1;
    SumsArgument sums{RowArgument(dweight), workspace.data()};
    if (!is_lone_block) sums.dweight.data = nullptr;
    const Staging staging(laid_out, tiling, launcher.device().arch);
    launcher.launch(plan, laid_out, {blocks, tiling.block(), staging.shared_bytes},
                    RowsArgument{RowArgument(dx), RowArgument(dresidual), RowArgument(dy),
                                 RowArgument(x), RowArgument(dsum)},
                    RowArgument(weight), sums, map);
    if (is_lone_block) return;
  }
  if (spec.weight_grad) {
    const auto [pack, lanes, groups] = SumTiling(spec.hidden);
    launcher.launch(plan_sum, spec, {(spec.hidden - 1) / (pack * lanes) + 1, {lanes, groups}},
                    RowArgument(dweight), workspace.data(), static_cast<int>(blocks));
  }
}

}  // namespace

extern constexpr Op rms_norm_backward_op{plain_name, "the gradients of rms_norm's x and weight",
                                         plain_parameters, plain_variants, plain_samples};

extern constexpr Op fused_add_rms_norm_backward_op{
    fused_name, "the gradients of fused_add_rms_norm's x, residual and weight", fused_parameters,
    fused_variants, fused_samples};

std::size_t rms_norm_backward_workspace(const ConstTensor& x) {
  return workspace_bytes(plain_name, x);
}

std::size_t fused_add_rms_norm_backward_workspace(const ConstTensor& dy) {
  return workspace_bytes(fused_name, dy);
}

void rms_norm_backward(const Engine& engine, Stream stream, const Tensor& dx,
                       const std::optional<Tensor>& dweight, const ConstTensor& dy,
                       const ConstTensor& x, const std::optional<ConstTensor>& weight,
                       Workspace workspace, const RmsNormOptions& options) {
  const char* op = plain_name;
  const std::optional<Tensor> absent;
  const Operands operands{{op, "x", x},
                          {op, "dy", dy},
                          {op, "", absent},
                          {op, "weight", weight},
                          {op, "dx", dx},
                          {op, "", absent},
                          {op, "dweight", dweight},
                          {op, workspace, dweight ? workspace_bytes(op, x) : 0}};
  const NormSpec norm(op, x.shape.back(), x.dtype, dtype_of(weight), options.eps,
                      options.weight_offset);
  run(op, engine, stream, without_add(norm), operands);
}

void fused_add_rms_norm_backward(const Engine& engine, Stream stream, const Tensor& dx,
                                 const std::optional<Tensor>& dresidual,
                                 const std::optional<Tensor>& dweight, const ConstTensor& dy,
                                 const std::optional<ConstTensor>& dresidual_out,
                                 const ConstTensor& residual_out,
                                 const std::optional<ConstTensor>& weight, Workspace workspace,
                                 const FusedAddRmsNormOptions& options) {
  const char* op = fused_name;
  const Operands operands{{op, "residual_out", residual_out},
                          {op, "dy", dy},
                          {op, "dresidual_out", dresidual_out},
                          {op, "weight", weight},
                          {op, "dx", dx},
                          {op, "dresidual", dresidual},
                          {op, "dweight", dweight},
                          {op, workspace, dweight ? workspace_bytes(op, dy) : 0}};
  const NormSpec norm(op, residual_out.shape.back(), dy.dtype, dtype_of(weight), options.eps,
                      options.weight_offset);
  run(op, engine, stream, {op, norm, residual_out.dtype, options.alpha}, operands);
}

}  // namespace fusejit
