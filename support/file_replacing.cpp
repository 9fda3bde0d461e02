// Replacing a file in one step, and clearing up after writers that were killed.
#include <cerrno>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/permissions.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

constexpr std::string_view staged_prefix = ".fusejit-", staged_suffix = ".tmp";

/// Writes and closes `file` under a lock, which tells sweepers that it is in use. On SMB a lock
/// fails all I/O through other descriptors. So the bytes go through this one, and the lock ends
/// before readers can find the file.
void fill(File& file, std::string_view bytes, Durability durability) {
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    unlink(file.path().c_str());  // A sweeper has got there first.
    fail_io("lock", file.path());
  }
  file.write(bytes);
  if (durability == Durability::flushed && fsync(file.descriptor()) != 0)
    fail_io("write", file.path());
  flock(file.descriptor(), LOCK_UN);  // Closing is not enough while a forked child has a copy.
  file.close();
}

/// Without `permissions`, the file gets those of any new one.
void stage_and_rename(const fs::path& path, std::string_view bytes, const fs::path& staging_folder,
                      Durability durability, const std::optional<Permissions>& permissions) {
  for (int attempt = 1;; ++attempt) {
    File file(staged_path(staging_folder, random_token()), O_RDWR | O_CREAT | O_EXCL,
              permissions ? S_IRUSR | S_IWUSR : DEFFILEMODE);
    try {
      if (permissions) permissions->give_to(file);
      fill(file, bytes, durability);
      if (rename(file.path().c_str(), path.c_str()) != 0) fail_io("write", path);
      return;
    } catch (const Error&) {
      // It passes for abandoned whenever it is not locked, and always where locks do not work.
      const bool was_swept = unlink(file.path().c_str()) != 0 && errno == ENOENT;
      if (!was_swept || attempt == 20) throw;
    }
  }
}

}  // namespace

fs::path staged_path(const fs::path& folder, std::string_view token) {
  return folder / formatted("{}{}{}", staged_prefix, token, staged_suffix);
}

void replace_file(const fs::path& path, std::string_view bytes, const fs::path& staging_folder,
                  Durability durability) {
  const fs::path target = link_target(path);
  stage_and_rename(target, bytes, target == path ? staging_folder : parent_folder(target),
                   durability, Permissions::of_file(path));
}

void replace_file(const fs::path& path, std::string_view bytes, const fs::path& staging_folder,
                  Durability durability, const Permissions& permissions) {
  stage_and_rename(path, bytes, staging_folder, durability, permissions);
}

void save_file(const fs::path& path, std::string_view bytes, Durability durability) {
  const fs::path target = link_target(path), folder = parent_folder(target);
  if (access(folder.c_str(), F_OK) != 0 && errno == ENOENT)
    fail(ErrorKind::io, "cannot write {}: its folder does not exist", target.string());
  remove_abandoned_files(folder);
  replace_file(path, bytes, folder, durability);
}

std::vector<fs::path> abandoned_files(const fs::path& folder) {
  std::vector<fs::path> found;
  for (const std::string& name : list_folder(folder)) {
    if (!name.starts_with(staged_prefix)) continue;
    const std::string token = name.substr(staged_prefix.size(), 16);
    const fs::path path = folder / name;
    if (path == staged_path(folder, token) && is_hex(token) && is_file(path) && !is_locked(path))
      found.push_back(path);
  }
  return found;
}

void remove_abandoned_files(const fs::path& folder) {
  for (const fs::path& path : abandoned_files(folder)) unlink(path.c_str());
}

}  // namespace fusejit
