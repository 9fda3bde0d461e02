#include "runtime/artifact.hpp"

#include <algorithm>

#include "runtime/extension_miss.hpp"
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
  if (!why.empty()) return formatted("the host code of {} is not loaded: {}", key_["name"], why);
  return formatted("the host code of {} is not cached.{}", key_["name"],
                   key_.is_extension() ? describe_extension_miss(engine_, key_, build_) : "");
}

void Artifact::store(std::string bytes, std::string tool, int major, int minor,
                     std::vector<Field> sources, std::string log, bool is_refusal) {
  const ForkBarrier barrier;
  Entry entry{key_, {}, std::move(sources), engine_.tally.count_compile(watch_.elapsed())};
  entry.binary.symbol = key_["name"];
  entry.binary.compiler = {major, minor, build_, 0, std::move(tool)};
  entry.binary.cubin = std::move(bytes);
  entry.binary.log = std::move(log);
  entry.is_refusal = is_refusal;
  log::info("built {} in {:.0f} ms", key_["name"], watch_.milliseconds());
  stores_.warn_once_if_not_stored(lookup_.keep(std::move(entry)).not_stored);
}

}  // namespace fusejit
