/// What Mamba-2's scan and its backward pass share. templates/ssd/ssd_args.h has the words.
#pragma once

#include "fusejit/ssd.hpp"
#include "ops/core/launcher.hpp"
#include "ops/core/view.hpp"
#include "ops/core/workspace.hpp"
#include "templates/ssd/ssd_args.h"

namespace fusejit::ssd_op {

inline constexpr int tile_size = 64, tile_elements = tile_size * tile_size;
inline constexpr int block_threads = 256, block_warps = 8;  ///< In every kernel.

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
bool wants_copy(const Call& call, const Operand& input);

/// The sizes that the parameters fix.
struct Tiling {
  explicit Tiling(const Spec& spec)
      : head_slices(divide_up(spec.size("head_size"), tile_size)),
        panels(divide_up(spec.size("state_size"), tile_size)),
        part_panels(panels % 2 == 0 && spec.dtype() != DType::fp32 ? 2 : 1),
        parts(panels / part_panels),
        tile_bytes(tile_elements << size_shift(spec.dtype())),
        steps_bytes(spec.dtype() == DType::fp32 ? sizeof(Steps<double>) : sizeof(Steps<float>)) {}

  /// Of a block that has so many tiles, and Steps for each stage.
  int shared_bytes(int tiles, int stages) const {
    return tiles * tile_bytes + divide_up(stages * steps_bytes, 1024) * 1024;
  }

  int head_slices, panels, part_panels, parts, tile_bytes, steps_bytes;
};

constexpr int shared_room(Arch arch) { return (has_large_shared_memory(arch) ? 227 : 99) << 10; }

struct Sizes : Tiling {
  explicit Sizes(const Call& call);

  /// The slots and the cuts of templates/tiles/sequences.cuh.
  std::int64_t slots(int span = tile_size) const {
    return is_packed ? length / span + sequences : batch * std::max(divide_up(length, span), 1);
  }
  std::int64_t cuts(int span) const { return batch * (length / span); }

  std::int64_t batch;
  int length, heads, groups;
  bool is_packed;
  int sequences;  ///< With the padding.
};

Program program(const Spec& spec, const char* file, const char* entry, Params constants = {});
RowsView rows_of(const Operand& tensor);

enum class Gate : std::uint8_t { either, absent, present };

/// A kernel of tiles, for wgmma and in portable code.
struct TileKernel {
  explicit TileKernel(const decltype(OpKernel::plan)& plan, Gate used_with = Gate::either);

  const OpKernel& on(const Spec& spec, Arch arch) const;

  OpKernel hopper, portable;
};

/// A variant of templates/ssd/scan.cuh. With none of these, it sums up segments in either
/// direction.
struct ScanKind {
  bool outputs = false, checkpoints = false, reverse = false;
};

struct ScanKernel : TileKernel {
  explicit ScanKernel(ScanKind kind, Gate used_with = Gate::either);

  ScanKind kind;
};

/// These, and the others that a Scan launches.
std::vector<const OpKernel*> all_kernels(std::initializer_list<const TileKernel*> of_tiles,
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
  SsdScanArgs arguments(int first_head, int heads) const;
  void launch(const Launcher& launcher, const ScanKernel& kernel, const SsdScanArgs& args) const;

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
