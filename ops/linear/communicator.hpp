#pragma once

#include <optional>

#include "fusejit/communicator.hpp"
#include "libraries/nccl.hpp"
#include "runtime/peer_memory.hpp"

namespace fusejit {

/// What a rank has agreed with the others.
class CommunicatorState {
 public:
  /// The elements of one message in an inbox: 16 rows of 8192.
  static constexpr int capacity = 1 << 17;

  CommunicatorState(const Engine& engine, int rank, int size,
                    const Communicator::AllGather& all_gather, const CommunicatorOptions& options);

  void check() const;

  /// Frees what it can as this begins and ends, also if the constructor throws.
  struct Sweeper {
    Sweeper() { PeerMemory::free_unused(); }
    ~Sweeper() { PeerMemory::free_unused(); }
  };

  Sweeper sweeper;                        ///< It outlasts the shares, and they outlast NCCL.
  std::vector<PeerMemory::Share> shares;  ///< This rank's first.
  const Engine engine;
  const std::vector<DType> dtypes;
  int device = current_device;
  int ranks_on_gpu = 1;  ///< Including this one.
  ExchangeArgs exchange = {};

  /// Why a route is closed. Empty if it is open.
  std::string no_peer_memory, no_nccl;
  std::optional<Nccl> nccl;

 private:
  struct Greeting;

  Greeting prepare(const DeviceScope& scope, const CommunicatorOptions& options);
  Greeting connect(const DeviceScope& scope, const std::vector<Greeting>& greetings);
  std::vector<Greeting> meet(const Communicator::AllGather& all_gather, Greeting mine);

  std::chrono::milliseconds timeout_;
  std::string problem_;  ///< Why a rank could not get ready.
};

inline CommunicatorState& state_of(const Communicator& communicator) {
  return *communicator.state_;
}

}  // namespace fusejit
