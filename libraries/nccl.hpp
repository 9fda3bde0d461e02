/// A NCCL communicator that never waits for ever.
#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <span>
#include <string>

#include "libraries/nccl_api.hpp"
#include "libraries/optional_library.hpp"
#include "support/file.hpp"
#include "templates/linear/linear_args.h"

namespace fusejit {

class Nccl {
 public:
  /// In place.
  struct Reduction {
    void* data;
    std::size_t count;
    nccl::DataType type;
    nccl::Reduction operation;
  };

  static OptionalLibrary library();

  /// Opens the library, or throws.
  explicit Nccl(const fs::path& setting);
  ~Nccl();
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  /// One rank makes this, for all to join().
  std::string new_id() const;

  /// Joins in the current context, and starts a watchdog. If `report` shows one call running for
  /// longer than `timeout`, or NCCL reports an error, that records the failure there and aborts.
  void join(const std::string& id, int rank, int size, std::chrono::milliseconds timeout,
            std::shared_ptr<RankReport> report);

  /// As one kernel. A failure is recorded in the report, and thrown.
  void all_reduce(Stream stream, std::span<const Reduction> reductions) const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::future<void> watchdog_ended_;
};

}  // namespace fusejit
