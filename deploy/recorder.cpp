#include "deploy/recorder.hpp"

#include <mutex>

#include <fcntl.h>

#include "deploy/manifest_item.hpp"
#include "support/log.hpp"

namespace fusejit {
namespace {

/// Adds to a manifest file that other processes may be adding to as well. A failure to record
/// costs one warning, and never a call.
class Recorder {
 public:
  Recorder(fs::path path, std::chrono::milliseconds lock_timeout)
      : path_(std::move(path)), lock_timeout_(lock_timeout) {}

  void record(const Request& request) {
    if (!request.program.untracked.empty()) {
      log::warn("{} is not recorded, because {}", request.program.name, request.program.untracked);
      return;
    }
    const std::scoped_lock lock(mutex_);
    try {
      const auto extent = [&] { return seen_.size() + ManifestAccess::archs(seen_).size(); };
      const std::size_t before = extent();
      ManifestAccess::add(seen_, request.program);
      ManifestAccess::add(seen_, request.arch);
      if (extent() > before) update_file();
    } catch (const Error& error) {
      warn_once(formatted("cannot record to {}: {}", path_.string(), error.what()));
    }
  }

 private:
  void update_file() {
    std::error_code error;
    fs::path path = fs::weakly_canonical(path_, error);  // Write through a link, not over it.
    if (error) path = path_;
    fs::create_directories(path.parent_path(), error);
    const FileLock turn(path.string() + ".fusejit-lock", lock_timeout_);

    const std::string text = fs::exists(path, error) ? read_file(path, max_manifest_bytes) : "";
    Manifest manifest = text.empty() ? Manifest() : parse_manifest(text, path, path.parent_path());
    const std::string canonical = manifest.to_json();
    // All that this process has seen goes in each time, which mends any update that was lost.
    const std::string updated = manifest.add(seen_).to_json();
    if (updated == canonical) return;
    if (!text.empty() && text != canonical) keep_original(path, text);
    save_file(path, updated, Durability::flushed);
    if (turn.status() != FileLock::Status::held) {
      warn_once(formatted("cannot lock {}; give each process a file of its own", path.string()));
    }
  }

  /// Rewriting a hand-written manifest would drop its comments, lists and paths.
  static void keep_original(const fs::path& path, const std::string& text) {
    const std::string copy = formatted("{}.{:08x}.orig", path.string(), checksum(text) >> 32);
    save_file(copy, text, Durability::flushed);
    log::warn("recording rewrites {}; the original is kept as {}", path.string(), copy);
  }

  void warn_once(const std::string& message) {
    if (!std::exchange(warned_, true)) log::warn("{}", message);
  }

  fs::path path_;
  std::chrono::milliseconds lock_timeout_;
  std::mutex mutex_;
  Manifest seen_;
  bool warned_ = false;
};

}  // namespace

Fetcher::Observer recorder_for(const Config& config) {
  if (config.record.empty()) return {};
  return [recorder = std::make_shared<Recorder>(config.record, config.lock_timeout)](
             const Request& request) { recorder->record(request); };
}

}  // namespace fusejit
