/// A file that some other tool than NVRTC builds, kept in the stores as a kernel is.
#pragma once

#include <optional>

#include "runtime/engine_state.hpp"
#include "runtime/lookup.hpp"
#include "support/process.hpp"

namespace fusejit {

class Artifact {
 public:
  /// Looks in the stores from the disk to `farthest`, and on a miss waits for its turn to build.
  /// Host code reaches the remote only if that has a secret. For bundles, see
  /// bundled_extensions.hpp.
  ///
  /// Throws if it must be built and compiling is off. `build` tells this machine's tools from
  /// others, whose entries are second best.
  Artifact(EngineState& engine, Key key, std::string build, Tier farthest);

  /// If this is null, build them and call store().
  const std::string* bytes() const { return found_ ? &found_->entry.binary.cubin : nullptr; }

  /// What was stored with the bytes, if they were built on this machine.
  std::string log() const { return found_ ? found_->entry.binary.log : ""; }

  /// Never throws for a store's sake. Neither the remote nor a bundle gets `sources` or `log`, so
  /// only those may quote the user's text. A refusal is never packed.
  void store(std::string bytes, std::string tool, int major, int minor, std::vector<Field> sources,
             std::string log = "", bool is_refusal = false);

  /// Lets others build it. store() may still follow.
  void end_turn() { lookup_.end_turn(); }

 private:
  std::optional<Entry> choose(std::vector<Entry> builds) const;
  std::string explain_miss() const;

  EngineState& engine_;
  Stores& stores_;
  Key key_;
  std::string build_;
  Lookup lookup_;
  std::optional<Fetched> found_;
  Stopwatch watch_;
};

}  // namespace fusejit
