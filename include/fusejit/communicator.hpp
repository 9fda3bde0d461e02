#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "fusejit/engine.hpp"
#include "fusejit/export.hpp"
#include "fusejit/tensor.hpp"

namespace fusejit {

/// How a Communicator is made.
struct CommunicatorOptions {
  int device = current_device;  ///< This rank's GPU.

  /// The types that calls may have. Their kernels are loaded at once, so that no rank is still
  /// compiling while another waits for it.
  std::vector<DType> dtypes = {DType::bf16, DType::fp16, DType::fp32};

  /// How long a call waits for the other ranks.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);

  /// The routes that may be used. One that any rank turns off is off for all.
  bool peer_memory = true;
  bool nccl = true;
};

class CommunicatorState;

/// One rank's end of a group of 1 to 8. Copies share their state.
///
/// Its buffers take 2 MiB for each rank in the group, and 2 MiB more. Ending the last copy waits
/// for the GPU and frees them. If a CUDA graph or another rank still has them then, they are freed
/// when this process next makes or ends a Communicator after that.
class FUSEJIT_API Communicator {
 public:
  /// Gives this rank's bytes to all ranks, and returns every rank's, in order.
  using AllGather = std::function<std::vector<std::string>(const std::string& bytes)>;

  /// All ranks construct theirs at the same time, in processes or in threads. `all_gather` is
  /// called a few times and is not kept; a time limit on it is the caller's affair. If one rank
  /// cannot get its GPU or its kernels ready, all of them throw.
  Communicator(const Engine& engine, int rank, int size, const AllGather& all_gather,
               const CommunicatorOptions& options = {});

  /// This rank's number, and how many ranks there are.
  int rank() const;
  int size() const;

  /// Which routes the group has. All ranks give the same answers.
  bool has_peer_memory() const;
  bool has_nccl() const;

  /// Throws ErrorKind::communication if a call that has already run on the GPU failed. From then
  /// on, so does every call: make a new Communicator on each rank.
  void check() const;

 private:
  friend CommunicatorState& state_of(const Communicator& communicator);

  std::shared_ptr<CommunicatorState> state_;
};

}  // namespace fusejit
