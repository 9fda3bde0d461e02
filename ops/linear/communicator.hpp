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

  /// Frees what it can when it ends, also if the constructor throws.
  struct Memory {
    Memory() { PeerMemory::free_unused(); }
    ~Memory() {
      shares.clear();
      PeerMemory::free_unused();
    }
    Memory(const Memory&) = delete;
    Memory& operator=(const Memory&) = delete;

    std::vector<PeerMemory::Share> shares;  ///< This rank's first.
  };

  Memory memory;  ///< It outlasts NCCL.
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
  void connect(const DeviceScope& scope, const std::vector<Greeting>& greetings);
  void agree(const Communicator::AllGather& all_gather);

  std::chrono::milliseconds timeout_;
};

inline CommunicatorState& state_of(const Communicator& communicator) {
  return *communicator.state_;
}

}  // namespace fusejit
