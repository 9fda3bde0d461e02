#pragma once

#include "native/array.hpp"
#include "ops/fused/fused_op.hpp"

namespace fusejit::python {

/// A graph, which joins the registry when it is first needed as an op.
class BoundGraph {
 public:
  explicit BoundGraph(fusion::Graph graph) : graph(std::move(graph)) {}

  const FusedOp& fused() const {
    return *(fused_ = fused_ != nullptr ? fused_ : &FusedOp::of(graph));
  }

  const fusion::Graph graph;

 private:
  mutable const FusedOp* fused_ = nullptr;  // Guarded by the GIL.
};

}  // namespace fusejit::python
