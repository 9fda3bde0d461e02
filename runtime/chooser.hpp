/// Decides which of a kernel's stored builds may serve on this machine.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "cache/entry.hpp"
#include "fusejit/config.hpp"
#include "jit/program.hpp"
#include "runtime/driver_limit.hpp"

namespace fusejit {

class Chooser {
 public:
  explicit Chooser(const Config& config) : config_(config) {}

  /// Found on first need. A failure is not remembered, so installing NVRTC cures a running process.
  const Toolchain& toolchain();
  const Toolchain* toolchain_if_any();

  /// Prefers this machine's compiler, then the newest. A lone build that read nothing of the
  /// toolkit is taken without looking for NVRTC at all. `is_shipped` is as for is_outdated().
  std::optional<Entry> choose(std::vector<Entry> builds, const Program& program, DriverLimit limit,
                              bool is_shipped);

  /// What was fetched unsigned runs only while the settings allow that.
  bool trusts(const Entry& entry) const;

  /// Whether the compiler might now make something else of the program. What is shipped has to
  /// serve other toolkits too, so it counts as outdated only where that is certain.
  bool is_outdated(const Binary& build, const Program& program, bool is_shipped);

  /// Whether a toolkit header that a build lists now has other contents on this machine.
  bool have_changed(const std::vector<ToolkitHeader>& headers);

 private:
  const Config& config_;
  std::mutex mutex_;
  std::optional<Toolchain> toolchain_;
};

}  // namespace fusejit
