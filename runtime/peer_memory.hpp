/// Memory that other GPUs, other processes and the host can reach. None of it is ever freed.
#pragma once

#include <string>

#include "runtime/device_scope.hpp"

namespace fusejit {

/// Zeroed, in the current context.
void* allocate_on_device(const DeviceScope& scope, std::size_t bytes);

/// Zeroed, and at the same address for every GPU.
void* allocate_on_host(const DeviceScope& scope, std::size_t bytes);

/// A block of device memory, as another rank needs to know it.
struct PeerBlock {
  /// `data` is from allocate_on_device().
  static PeerBlock of(const DeviceScope& scope, void* data);

  /// Where the block lies for the current context, whose own block is `mine`. Throws if it is out
  /// of reach.
  void* map(const DeviceScope& scope, const PeerBlock& mine) const;

  std::string machine, process, gpu;  ///< Each is unique in the world.
  std::uint64_t context = 0, address = 0;
  std::string ipc_handle = {};  ///< Empty if the driver gives none.
};

}  // namespace fusejit
