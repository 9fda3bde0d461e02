/// Keeping memory for as long as a CUDA graph may use it.
#pragma once

#include <memory>

#include "runtime/device_scope.hpp"

namespace fusejit {

/// The graph that the stream is being captured into, or null.
CUgraph capturing_graph(const DeviceScope& scope, Stream stream);

/// The graph and all that is made of it keep `share`. They give it up on a thread of the driver's,
/// where no CUDA call is allowed.
void tie_to_graph(const DeviceScope& scope, CUgraph graph, std::shared_ptr<void> share);

}  // namespace fusejit
