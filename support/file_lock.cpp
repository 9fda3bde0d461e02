#include <cerrno>
#include <thread>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/error.hpp"
#include "support/permissions.hpp"
#include "support/process.hpp"

namespace fusejit {
namespace {

using namespace std::chrono_literals;

/// Whether `file`'s path still leads to it.
bool is_still_linked(const File& file) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.descriptor(), &opened) == 0 && lstat(file.path().c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

/// Opens a lock's file, or creates it for all the users of its folder.
std::optional<File> open_lock(const fs::path& path) {
  for (int attempt = 0; attempt < 100; ++attempt) {
    if (auto file = File::try_open(path, O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR)) {
      Permissions::for_files_in(parent_folder(path)).give_to(*file);
      return file;
    }
    if (errno != EEXIST) break;
    // Only NFS and SMB need it open for writing.
    for (const int access : {O_RDWR, O_RDONLY}) {
      if (auto file = File::try_open(path, access | O_NOFOLLOW)) return file;
      if (errno != EACCES) break;
    }
    if (errno != ENOENT && errno != EACCES) break;
    std::this_thread::sleep_for(1ms);  // It has just been removed, or is about to be opened to us.
  }
  return std::nullopt;
}

}  // namespace

bool is_locked(const fs::path& path) {
  const auto file = File::try_open(path, O_RDONLY);
  return file && flock(file->descriptor(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

FileLock::FileLock(const fs::path& path, std::chrono::milliseconds timeout) {
  const Stopwatch watch;
  do {
    try {
      std::optional<File> opened = open_lock(path);
      if (!opened) return;
      file_.emplace(std::move(*opened));
    } catch (const Error&) {
      return;
    }
    while (flock(file_->descriptor(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK && errno != EINTR) {
        unlink(path.c_str());
        return;
      }
      if (watch.elapsed() >= timeout) {
        status_ = Status::timed_out;
        return;
      }
      std::this_thread::sleep_for(1ms);
    }
    // The previous holder unlinks the file as it leaves; a lock on that one would exclude nobody.
    status_ = is_still_linked(*file_) ? Status::held : Status::timed_out;
  } while (status_ != Status::held && watch.elapsed() < timeout);
}

FileLock::~FileLock() {
  if (status_ != Status::held || !file_ || file_->descriptor() < 0) return;
  unlink(file_->path().c_str());
  flock(file_->descriptor(), LOCK_UN);  // Closing is not enough while a forked child has a copy.
}

}  // namespace fusejit
