#include <ranges>

#include "fusejit/attention.hpp"
#include "ops/core/launcher.hpp"
#include "ops/core/view.hpp"
#include "templates/attention/attention_args.h"

namespace fusejit {
namespace {

constexpr int threads = 128, resident_blocks = 3, most_splits = 48, joining_warps = 6;

/// More multiprocessors never need less room, so a workspace is sized for this many.
constexpr int most_multiprocessors = 256;

/// A block of the first three variants takes 1, 2 or 4 queries. The last is for any layout.
constexpr int strided = 3;
int queries_of(int variant) { return variant == strided ? 1 : 1 << variant; }

int lanes_of(const Spec& spec) {
  return static_cast<int>(
      std::bit_ceil<unsigned>(std::max(divide_up(spec.size("head_size"), 8), 4)));
}
int depth_of(const Spec& spec) { return spec.dtype() == DType::fp32 ? 2 : 4; }

Program plan(const Spec& spec, int variant, Arch /*arch*/) {
  return spec.program("attention/decode_attention", "decode_attention",
                      {{"threads", threads},
                       {"resident_blocks", resident_blocks},
                       {"lanes", lanes_of(spec)},
                       {"depth", depth_of(spec)},
                       {"queries", queries_of(variant)},
                       {"aligned", variant != strided}});
}

Program plan_join(const Spec& spec, int /*variant*/, Arch /*arch*/) {
  return spec.program("attention/join_splits", "join_splits",
                      {{"warps", joining_warps}, {"most_splits", most_splits}});
}

const OpKernel kernel{plan, strided + 1}, join_kernel{plan_join};

/// How a call's queries and keys are shared out.
struct Shares {
  Shares(const Call& call, bool is_aligned)
      : group(call.size("heads") / call.size("key_heads")),
        group_queries(group * call.size("queries")),
        variant(!is_aligned ? strided : std::min(group_queries - 1, 2)),
        group_blocks(divide_up(group_queries, queries_of(variant))),
        blocks(std::int64_t{call.size("batch")} * call.size("key_heads") * group_blocks),
        turns(divide_up(call.size("length"), threads / lanes_of(call) * depth_of(call))) {}

  /// Enough to fill the GPU, or else a few to even out its waves. Two turns take less time than a
  /// second launch.
  int most_splits_on(int multiprocessors) const {
    const std::int64_t filling = std::int64_t{multiprocessors} * resident_blocks / blocks;
    return turns <= 2
               ? 1
               : std::min(turns,
                          static_cast<int>(std::clamp<std::int64_t>(filling, 6, most_splits)));
  }

  /// Those with which the last wave ends first. A block's start and end take about two turns.
  int splits_on(int multiprocessors) const {
    const int most = most_splits_on(multiprocessors);
    return std::ranges::min(std::views::iota(std::max(most - 5, 1), most + 1), {}, [&](int splits) {
      return divide_up(blocks * splits, multiprocessors * resident_blocks) *
             (divide_up(turns, splits) + 2);
    });
  }

  int group, group_queries, variant, group_blocks;
  std::int64_t blocks;
  int turns;
};

std::int64_t all_queries(const Call& call) {
  return std::int64_t{call.size("batch")} * call.size("heads") * call.size("queries");
}

std::size_t workspace(const Call& call) {
  if (all_queries(call) == 0) return 0;
  const int splits = Shares(call, true).most_splits_on(most_multiprocessors);
  return splits == 1 ? 0
                     : all_queries(call) * splits * (call.size("head_size") + 2) * sizeof(float);
}

void check(Call& call) {
  const int heads = call.size("heads"), key_heads = call.size("key_heads");
  if (heads > 0 && (key_heads == 0 || heads % key_heads != 0))
    reject("q has {} heads, which is no multiple of k's {}", heads, key_heads);
  if (std::int64_t{heads} * call.size("queries") > max_size || all_queries(call) > max_size)
    reject("q may have at most {} rows", max_size);
}

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const auto [q, k, v, mask, bias, out] = call.tensors<6>();
  const int head_size = call.size("head_size");
  const bool is_aligned =
      head_size % 8 == 0 && q.has_aligned_rows(8) && k.has_aligned_rows(8) && v.has_aligned_rows(8);
  const Shares shares(call, is_aligned);
  const int splits =
      shares.splits_on(std::min(launcher.device().multiprocessors, most_multiprocessors));
  const AttentionArgs args{view_of(q),
                           view_of(k),
                           view_of(v),
                           view_of(mask),
                           view_of(bias),
                           view_of(out),
                           static_cast<float*>(call.workspace()),
                           call.real_option(0),
                           call.size("length"),
                           splits,
                           shares.group,
                           shares.group_queries,
                           divisor(call.size("queries")),
                           divisor(call.size("heads")),
                           divisor(call.size("key_heads")),
                           divisor(shares.group_blocks)};
  launcher.launch(kernel, shares.variant, {{shares.blocks, splits}, threads}, args);
  if (splits == 1) return launcher.prepare(join_kernel, args);
  launcher.launch(join_kernel, 0,
                  {{all_queries(call), divide_up(head_size, 32)}, {32, joining_warps}}, args);
}

const Op& op = add_op({
    .name = "decode_attention",
    .summary = "attention of a few queries, whose heads may share keys",
    .signature = {R"(
        q: dtype[batch, heads, queries, head_size]
        k: dtype[batch, key_heads, length, head_size]
        v: like k
        mask?: bool[batch, heads, queries, length]
        bias?: dtype[batch, heads, queries, length]
        scale: float
        -> out: like q; same layout)",
                  {{"head_size", "", "the width of a head", 1, 256},
                   {"dtype", "", "the type of all tensors but the mask: fp32, fp16 or bf16"}}},
    .check = check,
    .kernels = {&kernel, &join_kernel},
    .run = run,
    .workspace = workspace,
    .samples = {"head_size=128 dtype=bf16", "head_size=20 dtype=fp32"},
});

}  // namespace

std::size_t decode_attention_workspace(const DecodeAttentionInputs& inputs) {
  const ConstTensor q{.dtype = inputs.q.dtype, .shape = inputs.q.shape},
      k{.dtype = inputs.q.dtype, .shape = inputs.k.shape};
  return workspace(Call::of_shapes(op, q, k));
}

void decode_attention(const Engine& engine, Stream stream, const Tensor& out,
                      const DecodeAttentionInputs& inputs, float scale, Workspace workspace) {
  Call(op, inputs.q, inputs.k, inputs.v, inputs.mask, inputs.bias, scale, out)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
