/// What Mamba-2's scan and its backward pass share. templates/chunks/chunks.h has the words.
#pragma once

#include "fusejit/ssd.hpp"
#include "ops/core/chunks.hpp"
#include "templates/ssd/ssd_args.h"

namespace fusejit::ssd_op {

using namespace chunks;

/// Workspaces are sized for this many, and a larger GPU is planned for as if it had no more.
inline constexpr int most_multiprocessors = 160;

inline const std::string inputs = R"(
    x: dtype[batch, length, heads, head_size]
    dt: [batch, length, heads]
    A: [heads]
    B: dtype[batch, length, groups, state_size]
    C: like B
    D?: [heads] | [heads, head_size]
    z?: like x
    dt_bias?: [heads]
    seq_idx?: int32[batch, length]
    cu_seqlens?: int32[offsets]
    initial_state?: )";
inline const std::string state_form =
    "fp32[offsets - 1, heads, head_size, state_size] if cu_seqlens"
    " | fp32[batch, heads, head_size, state_size]";
inline const std::string options = R"(
    dt_softplus: bool
    dt_min: float
    dt_max: float)";

inline const std::vector<Variable> params{
    {"head_size", "", "the channels of a head: 1 to 256", 1, 256},
    {"state_size", "", "the states of a channel: 1 to 256", 1, 256},
    {"dtype", "", "the type of x, B, C and z: fp32, fp16 or bf16"},
    {"z", "false", "whether there is a gate"}};

inline const std::vector<std::string> samples{"head_size=64 state_size=128 dtype=bf16",
                                              "head_size=80 state_size=20 dtype=fp16 z=true",
                                              "head_size=32 state_size=64 dtype=fp32"};

void check(Call& call);
inline Tiling tiling_of(const Spec& spec) {
  return {spec, spec.size("head_size"), spec.size("state_size"), false};
}
inline Sizes sizes_of(const Call& call) { return {call, tiling_of(call), call.size("groups")}; }

inline Program program(const Spec& spec, const char* file, const char* entry,
                       Params constants = {}) {
  return tiling_of(spec).program(spec, file, entry, std::move(constants));
}

/// A variant of templates/ssd/scan.cuh. It is gated if it has outputs but no checkpoints, and z is
/// there.
StagedKernel scan_kernel(ScanKind kind, const Condition& is_used = {});

/// These, and the others that a Scan launches.
std::vector<const OpKernel*> all_kernels(std::initializer_list<const StagedKernel*> of_tiles,
                                         std::vector<const OpKernel*> others = {});

/// The launches of a scan, in either direction.
class Scan {
 public:
  /// Takes what it needs to scan up to `heads` at a time.
  Scan(const Call& call, int heads, int multiprocessors, WorkspaceLayout& layout);

  const Sizes& sizes() const { return sizes_; }
  SsdStepsArgs steps_arguments() const;
  void find_steps(const Launcher& launcher) const;

  /// Those of a forward scan of these heads, with no output.
  ChunkScanArgs arguments(int first_head, int heads) const;
  void launch(const Launcher& launcher, const StagedKernel& kernel,
              const ChunkScanArgs& args) const;

 private:
  const Call& call_;
  Sizes sizes_;
  int span_;
  void* steps_;
  float *summaries_, *decays_;
};

/// For asking the size of a workspace.
Call call_of_shapes(const Op& op, const SsdInputs& given, auto... leading) {
  std::array<std::optional<ConstTensor>, 4> its{given.x, given.B, given.z, given.cu_seqlens};
  for (std::optional<ConstTensor>& each : its) {
    const DType dtype = &each == &its[3] ? DType::int32 : given.x.dtype;
    if (each) each = ConstTensor{.dtype = dtype, .shape = each->shape};
  }
  constexpr auto none = std::nullopt;
  return Call::of_shapes(op, leading..., its[0], none, none, its[1], none, none, its[2], none, none,
                         its[3]);
}

}  // namespace fusejit::ssd_op
