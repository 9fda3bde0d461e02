#include "engine/recorder.hpp"

#include <cstdlib>
#include <map>
#include <mutex>

#include "deploy/recording.hpp"
#include "support/log.hpp"
#include "support/process.hpp"

namespace fusejit {
namespace {

/// Engines that record to one file share what is known of it, so that each need not read it again.
struct Recordings {
  std::mutex mutex;
  std::map<fs::path, Recording> by_path;
};

enum class Tidying { all, if_worth_it };

void tidy(Recordings& recordings, Tidying tidying) noexcept try {
  const ForkBarrier barrier;
  const std::scoped_lock lock(recordings.mutex);
  for (auto& [path, recording] : recordings.by_path) {
    try {
      if (tidying == Tidying::all || recording.is_worth_tidying()) recording.tidy();
    } catch (const Error& error) {
      log::info("{} is complete, but keeps its blank space: {}", path.string(), error.what());
    }
  }
} catch (const std::exception&) {
  return;  // This process was forked at a bad moment. Its parent tidies.
}

/// Never destroyed: threads may record during exit.
Recordings& all_recordings() {
  static Recordings* const instance = [] {
    std::atexit([] { tidy(all_recordings(), Tidying::all); });
    return new Recordings;
  }();
  return *instance;
}

/// Records one Engine's requests. A failure to record costs one warning, and never a call.
class Recorder {
 public:
  Recorder(fs::path path, std::chrono::milliseconds lock_timeout)
      : path_(std::move(path)), lock_timeout_(lock_timeout) {}
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() { pause_recording(); }

  void record(const Request& request) {
    if (!request.program.untracked.empty()) {
      log::warn("{} is not recorded, because {}", request.program.name, request.program.untracked);
      return;
    }
    add([&](Manifest& latest) {
      ManifestAccess::add(latest, request.program);
      ManifestAccess::add(latest, request.arch);
    });
  }

  void record(const Key& extension, const std::string& problem) {
    const ForkBarrier barrier;
    add([&](Manifest& latest) { ManifestAccess::add(latest, {extension, problem}); });
  }

 private:
  void add(const std::function<void(Manifest&)>& fill) {
    Recordings& recordings = all_recordings();
    const std::scoped_lock lock(recordings.mutex);
    try {
      Manifest latest;
      fill(latest);
      const auto extent = [&] { return seen_.size() + ManifestAccess::archs(seen_).size(); };
      const std::size_t before = extent();
      seen_.add(latest);
      if (extent() == before) return;

      Recording& recording = recordings.by_path.try_emplace(path_, path_).first->second;
      if (!recording.add(latest, seen_, lock_timeout_))
        warn_once(formatted("cannot lock {}; give each process a file of its own", path_.string()));
    } catch (const Error& error) {
      warn_once(formatted("cannot record to {}: {}", path_.string(), error.what()));
    }
  }

  void warn_once(const std::string& message) {
    if (!std::exchange(warned_, true)) log::warn("{}", message);
  }

  fs::path path_;
  std::chrono::milliseconds lock_timeout_;
  Manifest seen_;
  bool warned_ = false;
};

}  // namespace

Fetcher::Observer recorder_for(const Config& config) {
  if (config.record.empty()) return {};
  const auto recorder = std::make_shared<Recorder>(config.record, config.lock_timeout);
  return {
      [recorder](const Request& request) { recorder->record(request); },
      [recorder](const Key& key, const std::string& problem) { recorder->record(key, problem); }};
}

void pause_recording() { tidy(all_recordings(), Tidying::if_worth_it); }

}  // namespace fusejit
