/// The host's side of templates/chunks: what Mamba-2's scan and the delta rule share.
#pragma once

#include "ops/core/launcher.hpp"
#include "ops/core/view.hpp"
#include "ops/core/workspace.hpp"
#include "templates/chunks/chunks.h"

namespace fusejit::chunks {

inline constexpr int tile_size = 64, tile_elements = tile_size * tile_size;
inline constexpr int block_threads = 256, block_warps = 8;

/// The sizes that the parameters fix.
struct Tiling {
  Tiling(const Spec& spec, int head_size, int state_size, bool solves);

  Program program(const Spec& spec, const char* file, const char* entry,
                  Params constants = {}) const;

  int head_size, state_size;
  bool solves;
  int head_slices, panels, part_panels, parts, tile_bytes, steps_bytes;
};

struct Sizes : Tiling {
  Sizes(const Call& call, const Tiling& tiling, int groups);

  /// The slots and the cuts of templates/chunks/sequences.cuh.
  std::int64_t slots(int span = tile_size) const {
    return is_packed ? length / span + sequences : batch * std::max(divide_up(length, span), 1);
  }
  std::int64_t cuts(int span) const { return batch * (length / span); }

  std::int64_t batch;
  int length, heads, groups;
  bool is_packed;
  int sequences;  ///< With the padding.
  Sequences for_kernels;
};

/// For an op's `check` and its `wants_copy`.
void check_sequences(const Call& call);
bool wants_copy(const Call& call, const Operand& input);

RowsView rows_of(const Operand& tensor);

/// [batch, length, heads, whole slices] in a workspace, whose first head has the index
/// `first_head`.
RowsView rows_in(void* room, const Sizes& sizes, int heads, int first_head = 0);

/// A variant of a scan. With none of these, it sums up segments in either direction.
struct ScanKind {
  bool outputs = false, mixes = false, gate = false, checkpoints = false, reverse = false;
};

/// A block's shared memory: some tiles, and as many stages as fit, each with more tiles and Steps.
struct Stages {
  int count(Arch arch) const;
  int bytes(int stages) const;

  Tiling tiling;
  int tiles, stage_tiles, most = 3;
  int threads = block_threads, more_bytes = 0;
  std::optional<ScanKind> scan = {};
};

Stages scan_stages(const Tiling& tiling, ScanKind kind);

using Condition = std::function<bool(const Spec&)>;

/// A kernel of tiles, for wgmma and in portable code.
class StagedKernel {
 public:
  StagedKernel(const char* file, const char* entry, std::function<Stages(const Spec&)> stages,
               const Condition& is_used = {});

  void launch(const Call& call, const Launcher& launcher, std::int64_t blocks,
              const auto& args) const {
    const Arch arch = launcher.device().arch;
    const Stages its = stages_(call);
    launcher.launch(hopper.is_used(call, arch) ? hopper : portable, 0,
                    {blocks, its.threads, its.bytes(its.count(arch))}, args);
  }

  OpKernel hopper, portable;

 private:
  std::function<Stages(const Spec&)> stages_;
};

std::vector<const OpKernel*> with_kernels(std::initializer_list<const StagedKernel*> staged,
                                          std::vector<const OpKernel*> others = {});

}  // namespace fusejit::chunks
