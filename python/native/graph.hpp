#pragma once

#include "native/foreign.hpp"
#include "ops/fused/fused_op.hpp"

namespace fusejit::python {

/// The dtype of a trace, which is torch's or has a name.
inline std::optional<DType> traced_dtype(nb::handle object) {
  const Torch* torch = Torch::get();
  const std::optional<DType> dtype = torch != nullptr ? torch->dtype_of(object) : std::nullopt;
  return dtype ? dtype : dtype_named(object);
}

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
