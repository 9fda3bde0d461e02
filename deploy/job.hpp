/// Warming, cut into steps that threads or processes can share out.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "deploy/manifest_item.hpp"
#include "fusejit/deploy.hpp"
#include "ops/core/spec.hpp"
#include "runtime/fetcher.hpp"

namespace fusejit {

/// One kernel to build. It is small: the program is planned when it is needed.
struct Job {
  Planner planner() const;
  Request request() const { return {planner()(arch), arch}; }

  /// The kernel, its variant and its architecture.
  std::string describe() const;

  std::shared_ptr<const ManifestItem> item;
  Spec::Variant variant;  ///< Of an op.
  Arch arch;
};

std::vector<Job> jobs_for(const Manifest& manifest, const std::vector<Arch>& archs);

/// Reads lists such as "sm_90,sm_100". The result is sorted, without repeats.
std::vector<Arch> parse_archs(const std::vector<std::string>& lists);

/// `named` if there are any, or else the manifest's, or else those of this machine's GPUs. Only
/// the last initialises CUDA, and a manifest of extensions alone does without it.
std::vector<Arch> choose_archs(const std::vector<std::string>& named, const Manifest& manifest);

struct Outcome {
  enum class Status : char { compiled, cached, failed };

  Status status = Status::failed;
  std::string message = {};  ///< Why it failed, or else what the work hands back.
  Publication publication = Publication::not_wanted;
};

/// Makes sure that this machine and the remote hold the job's kernel. Failures are returned, not
/// thrown.
Outcome warm_one(Fetcher& fetcher, const Job& job);

/// Turns into failures the kernels that have been evicted to make room for the rest, and counts
/// them.
std::size_t mark_evicted(Fetcher& fetcher, const std::vector<Job>& jobs,
                         std::vector<Outcome>& outcomes);

/// Adds the outcomes to `report`.
void summarise(const std::vector<Job>& jobs, const std::vector<Outcome>& outcomes,
               WarmReport& report);

}  // namespace fusejit
