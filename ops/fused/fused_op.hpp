/// A graph as an op in the registry.
#pragma once

#include "ops/fused/generated.hpp"

namespace fusejit {

/// Its signature has the graph's inputs, its numbers and its outputs.
class FusedOp {
 public:
  /// Equal graphs get the same one, which stays for good.
  static const FusedOp& of(const fusion::Graph& graph);

  FusedOp(const fusion::Graph& graph, std::string text, std::string name);

  const Op& op() const { return *op_; }

  /// Those that a call on aligned tensors can need.
  std::vector<Program> programs(Arch arch) const;

  const ScheduledGraph scheduled;

 private:
  GeneratedKernels kernels_;
  const Op* op_ = nullptr;
};

}  // namespace fusejit
