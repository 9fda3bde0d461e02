#include "deploy/bundle_output.hpp"

#include <sys/stat.h>

#include "cache/bundle.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace fusejit {
namespace {

constexpr std::string_view turn_prefix = ".fusejit-pack-", turn_suffix = ".lock";

void check_bundle_path(const fs::path& path) {
  std::error_code error;
  if (const fs::path target = link_target(path); !is_folder(parent_folder(target)))
    reject("cannot write {}: its folder does not exist", target.string());
  if (!fs::exists(path, error)) return;
  const bool replaceable = is_file(path) && (path.extension() == ".fjb" ||
                                             fs::is_empty(path, error) || Bundle::is_bundle(path));
  if (!replaceable) reject("{} exists and is not a bundle; choose another name", path.string());
}

fs::path lock_file_of(const fs::path& bundle) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(link_target(bundle), error), error);
  if (error) fail(ErrorKind::io, "cannot write {}: {}", bundle.string(), error.message());
  return real.parent_path() /
         formatted("{}{:016x}{}", turn_prefix, checksum(real.filename().native()), turn_suffix);
}

/// Deletes those of writers that were killed, in the one safe way: by taking and releasing them.
void clear_lock_files(const fs::path& folder) {
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with(turn_prefix) && name.ends_with(turn_suffix))
      const FileLock taken(folder / name, {});
  }
}

std::string stamp_of(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  return formatted("{} {} {}.{}", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                   status.st_mtim.tv_nsec);
}

}  // namespace

BundleOutput::BundleOutput(fs::path path) : path_(std::move(path)) {
  using namespace std::chrono_literals;
  check_bundle_path(path_);
  const fs::path lock = lock_file_of(path_);
  clear_lock_files(lock.parent_path());
  if (turn_.emplace(lock, 10s).status() == FileLock::Status::timed_out) {
    log::warn("waiting for another process to finish writing {}", path_.string());
    if (turn_.emplace(lock, 1h).status() == FileLock::Status::timed_out)
      fail(ErrorKind::io, "another process has been writing {} for an hour", path_.string());
  }
  stamp_ = stamp_of(path_);
}

std::size_t BundleOutput::write(std::vector<std::string> entries, const Manifest& manifest,
                                const std::string& writer) const {
  const std::string bytes = Bundle::encode(std::move(entries), manifest.to_json(), writer);
  if (stamp_of(path_) != stamp_) {  // By a writer that takes no turn, or where locks do not work.
    fail(ErrorKind::io, "another process changed {} meanwhile, so it was not written; try again",
         path_.string());
  }
  save_file(path_, bytes, Durability::flushed);
  return bytes.size();
}

}  // namespace fusejit
