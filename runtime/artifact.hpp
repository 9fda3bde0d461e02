/// A file that some other tool than NVRTC builds, kept in the stores as a kernel is.
#pragma once

#include <optional>

#include "runtime/engine_state.hpp"
#include "support/process.hpp"

namespace fusejit {

class Artifact {
 public:
  /// Host code reaches the remote only if that has a secret, and some is of no use elsewhere.
  enum class Reach { machine, fleet };

  /// Looks in the stores, and on a miss waits for its turn to build, as Fetcher does. Throws if it
  /// must be built and compiling is off. `build` tells this machine's tools from others, whose
  /// entries are second best.
  Artifact(EngineState& engine, Key key, std::string build, Reach reach);

  /// If there is none, build it and call store().
  const std::optional<Entry>& found() const { return found_; }

  /// Never throws for a store's sake. Where the bytes quote a source, `for_fleet` is what the
  /// remote gets in their place.
  void store(std::string bytes, std::string tool, int major, int minor, std::vector<Field> sources,
             std::optional<std::string> for_fleet = {});

  /// Lets others build it. store() may still follow.
  void end_turn();

 private:
  bool take_best(std::vector<Entry> builds);
  bool take_from_disk();
  bool take_from_remote(std::vector<Entry> builds);
  void put_on_disk(const Entry& entry) const;

  EngineState& engine_;
  Key key_;
  std::string build_;
  const RemoteCache* remote_;
  std::optional<Entry> found_;
  std::optional<FileLock> lock_;
  RemoteCache::Lease lease_;
  Stopwatch watch_;
};

}  // namespace fusejit
