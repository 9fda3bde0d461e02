/// What `cache stats` and `doctor` say about the remote cache.
#pragma once

#include <string>

#include "cache/remote_cache.hpp"

namespace fusejit::cli {

struct RemoteSurvey {
  /// "12 kernels, 1.5 MiB".
  std::string contents() const;

  std::string error;  ///< Why the server could not be read; empty if it could.
  std::size_t kernel_count = 0;
  std::uint64_t bytes = 0;
  bool is_complete = false;  ///< A huge database is counted for a few seconds only.

  /// A few kernels are fetched and checked as a call would.
  std::size_t checked = 0, refused = 0;
  std::string last_refusal;
};

RemoteSurvey survey(const RemoteCache& remote);

/// Why the server refuses a write; empty if it takes one. It leaves nothing there.
std::string write_problem(const RemoteCache& remote);

}  // namespace fusejit::cli
