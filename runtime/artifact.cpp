#include "runtime/artifact.hpp"

#include <algorithm>

#include "support/log.hpp"

namespace fusejit {

Artifact::Artifact(EngineState& engine, Key key, std::string build, Tier farthest)
    : engine_(engine),
      stores_(engine.fetcher.stores()),
      key_(std::move(key)),
      build_(std::move(build)),
      lookup_(stores_, key_, {Tier::disk, farthest},
              [this](std::vector<Entry> builds, Tier) { return choose(std::move(builds)); }) {
  const ForkBarrier barrier;
  found_ = lookup_.find();
  if (!found_) {
    stores_.ask_leave_to_compile([this] { return explain_miss(); });
    found_ = lookup_.await_turn();
  }
  if (found_) stores_.warn_once_if_not_stored(found_->not_stored);
  watch_ = {};
}

std::optional<Entry> Artifact::choose(std::vector<Entry> builds) const {
  auto best = std::ranges::find(builds, build_,
                                [](const Entry& entry) { return entry.binary.compiler.build; });
  if (best == builds.end() && !engine_.config.exact_compiler) best = builds.begin();
  if (best == builds.end()) return std::nullopt;
  return std::move(*best);
}

std::string Artifact::explain_miss() const {
  // Where it goes on to be built, store() gives the reason.
  const bool is_final = engine_.config.compile == CompileMode::off;
  const std::string why = is_final ? stores_.why_not_loaded(key_) : "";
  return formatted("the host code of {} is not {}", key_["name"],
                   why.empty() ? "cached" : "loaded: " + why);
}

void Artifact::store(std::string bytes, std::string tool, int major, int minor,
                     std::vector<Field> sources, std::optional<std::string> for_fleet) {
  const ForkBarrier barrier;
  Entry entry{key_, {}, std::move(sources), engine_.tally.count_compile(watch_.elapsed())};
  entry.binary.symbol = key_["name"];
  entry.binary.compiler = {major, minor, build_, 0, std::move(tool)};
  log::info("built {} in {:.0f} ms", key_["name"], watch_.milliseconds());

  std::optional<Entry> shared;
  if (for_fleet) shared.emplace(entry).binary.cubin = std::move(*for_fleet);
  entry.binary.cubin = std::move(bytes);
  stores_.warn_once_if_not_stored(lookup_.keep(std::move(entry), shared).not_stored);
}

}  // namespace fusejit
