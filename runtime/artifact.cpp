#include "runtime/artifact.hpp"

#include <algorithm>

#include "support/error.hpp"
#include "support/log.hpp"

namespace fusejit {

Artifact::Artifact(EngineState& engine, Key key, std::string build, Reach reach)
    : engine_(engine),
      key_(std::move(key)),
      build_(std::move(build)),
      remote_(reach == Reach::fleet ? engine.fetcher.remote() : nullptr) {
  const ForkBarrier barrier;
  if (take_from_disk() || (remote_ != nullptr && take_from_remote(remote_->find(key_)))) return;

  const Config& config = engine.config;
  if (config.compile == CompileMode::off) {
    const std::string why = engine.fetcher.why_not_loaded(key_);
    fail(ErrorKind::not_cached, "compiling is off, and the host code of {} is not {}", key_["name"],
         why.empty() ? "cached" : "loaded: " + why);
  }
  if (config.compile == CompileMode::warn)
    log::warn("the host code of {} is not cached", key_["name"]);

  if (const DiskCache* disk = engine.fetcher.disk())
    lock_.emplace(disk->lock(key_.id(), config.lock_timeout));
  if (!take_from_disk() && remote_ != nullptr) {
    lease_ = remote_->await_turn(
        key_, [&](std::vector<Entry> builds) { return take_from_remote(std::move(builds)); });
  }
  if (found_) end_turn();
  watch_ = {};
}

bool Artifact::take_best(std::vector<Entry> builds) {
  auto best = std::ranges::find(builds, build_,
                                [](const Entry& entry) { return entry.binary.compiler.build; });
  if (best == builds.end() && !engine_.config.exact_compiler) best = builds.begin();
  if (best != builds.end()) found_ = std::move(*best);
  return found_.has_value();
}

bool Artifact::take_from_disk() {
  const DiskCache* disk = engine_.fetcher.disk();
  if (disk == nullptr || !take_best(disk->find(key_.id()))) return false;
  ++engine_.tally.disk_hits;
  return true;
}

bool Artifact::take_from_remote(std::vector<Entry> builds) {
  if (!take_best(std::move(builds))) return false;
  ++engine_.tally.remote_hits;
  put_on_disk(*found_);
  return true;
}

void Artifact::put_on_disk(const Entry& entry) const {
  engine_.fetcher.warn_once_if_not_stored(engine_.fetcher.store(entry));
}

void Artifact::store(std::string bytes, std::string tool, int major, int minor,
                     std::vector<Field> sources, std::optional<std::string> for_fleet) {
  const ForkBarrier barrier;
  Entry entry{key_, {}, std::move(sources)};
  entry.binary.cubin = std::move(bytes);
  entry.binary.symbol = key_["name"];
  entry.binary.compiler = {major, minor, build_, 0, std::move(tool)};
  entry.compile_time = std::chrono::duration_cast<std::chrono::microseconds>(watch_.elapsed());
  ++engine_.tally.compiles;
  engine_.tally.compile_nanoseconds += watch_.elapsed().count();
  log::info("built {} in {:.0f} ms", key_["name"], watch_.milliseconds());
  put_on_disk(entry);
  if (for_fleet) entry.binary.cubin = std::move(*for_fleet);
  if (remote_ != nullptr) remote_->publish(entry);
  end_turn();
}

void Artifact::end_turn() {
  lease_ = nullptr;
  lock_.reset();
}

}  // namespace fusejit
