/// Memory that other GPUs, other processes and the host can reach.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/device_scope.hpp"

namespace fusejit {

/// A block of device memory, as another rank needs to know it.
struct PeerBlock {
  std::string machine, process, gpu;  ///< Each is unique in the world.
  std::uint64_t context = 0, address = 0;
  std::string ipc_handle = {};  ///< Empty if the driver gives none.
};

/// One rank's memory. Whatever may use it holds a share: the rank, the other ranks in this process,
/// and graphs. Ranks in other processes say in the block itself that they have it open.
///
/// Graphs give up their shares where no CUDA call is allowed, so only free_unused() frees any.
class PeerMemory {
 public:
  using Share = std::shared_ptr<PeerMemory>;

  /// In the current context, with these two blocks, which are zeroed.
  static Share allocate(const DeviceScope& scope, std::size_t device_bytes, std::size_t host_bytes);

  /// Frees what nothing uses any more, which waits for its GPU. Never fails.
  static void free_unused() noexcept;

  void* on_device() const;
  void* on_host() const { return on_host_; }  ///< At the same address for every GPU.

  /// Allocates the zeroed block that the other ranks map. All ranks give the same size.
  PeerBlock offer(const DeviceScope& scope, std::size_t bytes);

  /// Where a rank's block lies for this one, whose number is `rank`. Throws if it is out of reach.
  /// For a block of this process, a share in it joins `shares`.
  void* map(const DeviceScope& scope, const PeerBlock& block, int rank, std::vector<Share>& shares);

 private:
  struct Api;

  void close_others(const Api& api);
  bool is_open_elsewhere(const Api& api) const;
  bool free(const Driver& driver);

  CUcontext context_ = nullptr;
  unsigned long long context_id_ = 0;
  CUstream stream_ = nullptr;  ///< Its own, which disturbs no capture.
  CUdeviceptr on_device_ = 0;
  void* on_host_ = nullptr;
  PeerBlock offered_;
  std::size_t offered_bytes_ = 0;  ///< Followed by a byte for each rank, set while it has it open.
  std::size_t rank_ = 0;
  std::vector<CUdeviceptr> opened_;  ///< Other processes' blocks.
};

/// If the stream is being captured, its graph and all that is made of that keep `shares`.
void lend_to_graph(const DeviceScope& scope, Stream stream,
                   const std::vector<PeerMemory::Share>& shares);

}  // namespace fusejit
