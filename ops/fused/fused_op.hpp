/// A graph as an op in the registry.
#pragma once

#include <deque>

#include "fusion/schedule.hpp"
#include "ops/core/launcher.hpp"

namespace fusejit {

/// Its signature has the graph's inputs, its numbers and its outputs. The tensors' leading
/// dimensions broadcast. A table has one more dimension, before its last.
class FusedOp {
 public:
  /// Equal graphs get the same one, which stays for good.
  static const FusedOp& of(const fusion::Graph& graph);

  explicit FusedOp(const fusion::Graph& its, std::string text, std::string name);

  /// The kernels for some architectures.
  struct Plan {
    Plan(const fusion::Graph& graph, bool has_clusters) : schedule(graph, has_clusters) {}

    fusion::Schedule schedule;
    std::deque<OpKernel> kernels = {};  ///< One for each of the schedule's.
  };

  const Plan& plan_for(Arch arch) const {
    return plans_[has_clusters(arch) ? 0 : plans_.size() - 1];
  }
  const std::deque<Plan>& plans() const { return plans_; }
  const Op& op() const { return *op_; }

  /// Those that a call on aligned tensors can need.
  std::vector<Program> programs(Arch arch) const;

  /// How many of a tensor's dimensions are not leading ones.
  std::size_t row_rank(fusion::Slot slot) const { return (tables_ & set_of(slot)) != 0 ? 2 : 1; }

  const fusion::Graph graph;
  OpKernel sums_kernel;

 private:
  static bool has_clusters(Arch arch) { return has_large_shared_memory(arch); }

  std::string signature_text();
  Program program_of(const fusion::TiledBody& kernel, bool is_aligned) const;

  std::deque<Plan> plans_;  ///< With clusters, and without them if that makes a difference.
  Set tables_ = 0;
  const Op* op_ = nullptr;
};

inline constexpr int sums_threads = 512;

/// Its Op::run and Op::workspace.
void launch_fused(const FusedOp& fused, const Call& call, const Launcher& launcher);
std::size_t fused_workspace(const FusedOp& fused, const Call& call);

}  // namespace fusejit
