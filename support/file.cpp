#include "support/file.hpp"

#include <algorithm>
#include <cerrno>
#include <thread>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

constexpr std::string_view staged_prefix = ".fusejit-", staged_suffix = ".tmp";

/// Whether `file`'s path still leads to it.
bool is_still_linked(const File& file) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.descriptor(), &opened) == 0 && lstat(file.path().c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace

void fail_io(std::string_view action, const fs::path& path) {
  const std::string reason = std::generic_category().message(errno);
  fail(ErrorKind::io, "cannot {} {}: {}", action, path.string(), reason);
}

File::File(fs::path path, int flags)
    : path_(std::move(path)),
      descriptor_(static_cast<int>(
          TEMP_FAILURE_RETRY(open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)))) {
  if (descriptor_ < 0) fail_io("open", path_);
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::for_reading(const fs::path& path) {
  File file(path, O_RDONLY);
  struct stat status{};
  if (fstat(file.descriptor_, &status) != 0) fail_io("read", path);
  if (!S_ISREG(status.st_mode)) {
    fail(ErrorKind::io, "cannot read {}: it is not a regular file", path.string());
  }
  return file;
}

std::uint64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_io("read", path_);
  return static_cast<std::uint64_t>(status.st_size);
}

std::string File::read(std::uint64_t offset, std::size_t count) const {
  std::string bytes(count, '\0');
  std::size_t done = 0;
  while (done < count) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        pread(descriptor_, bytes.data() + done, count - done, static_cast<off_t>(offset + done)));
    if (got < 0) fail_io("read", path_);
    if (got == 0) break;
    done += static_cast<std::size_t>(got);
  }
  bytes.resize(done);
  return bytes;
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t put = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (put < 0) fail_io("write", path_);
    bytes.remove_prefix(static_cast<std::size_t>(put));
  }
}

void File::close() {
  if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) fail_io("write", path_);
}

std::string read_file(const fs::path& path, std::uint64_t limit) {
  const File file = File::for_reading(path);
  const std::uint64_t size = file.size();
  if (size > limit) {
    fail(ErrorKind::io, "cannot read {}: it has {} bytes, and the limit is {}", path.string(), size,
         limit);
  }
  return file.read(0, size);
}

void replace_file(const fs::path& path, std::string_view bytes, const fs::path& staging_folder,
                  Durability durability) {
  for (int attempt = 1;; ++attempt) {
    const fs::path staged =
        staging_folder / formatted("{}{}{}", staged_prefix, random_token(), staged_suffix);
    const File locked(staged, O_RDWR | O_CREAT | O_EXCL);
    flock(locked.descriptor(), LOCK_EX | LOCK_NB);
    try {
      File file(staged, O_WRONLY);  // Closing it reports late errors, and keeps the lock.
      file.write(bytes);
      if (durability == Durability::flushed && fsync(file.descriptor()) != 0)
        fail_io("write", path);
      file.close();
      if (rename(staged.c_str(), path.c_str()) != 0) fail_io("write", path);
      return;
    } catch (const Error&) {
      // It passes for abandoned until it is locked, and always where locks do not work.
      const bool was_swept = unlink(staged.c_str()) != 0;
      if (!was_swept || attempt == 5) throw;
    }
  }
}

std::vector<fs::path> abandoned_files(const fs::path& folder) {
  std::vector<fs::path> found;
  for (const std::string& name : list_folder(folder)) {
    if (!name.starts_with(staged_prefix)) continue;
    const std::string token = name.substr(staged_prefix.size(), 16);
    if (name == formatted("{}{}{}", staged_prefix, token, staged_suffix) && is_hex(token) &&
        is_file(folder / name) && !is_locked(folder / name))
      found.push_back(folder / name);
  }
  return found;
}

void remove_abandoned_files(const fs::path& folder) {
  for (const fs::path& path : abandoned_files(folder)) unlink(path.c_str());
}

void save_file(const fs::path& path, std::string_view bytes, Durability durability) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  remove_abandoned_files(folder);
  replace_file(path, bytes, folder, durability);
}

bool is_locked(const fs::path& path) {
  try {
    const File file(path, O_RDONLY);
    return flock(file.descriptor(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  } catch (const Error&) {
    return false;
  }
}

void create_private_folders(const fs::path& path) {
  const auto created = [&] { return mkdir(path.c_str(), 0700) == 0 || errno == EEXIST; };
  if (created()) return;
  if (errno == ENOENT && path.has_parent_path() && path.parent_path() != path) {
    create_private_folders(path.parent_path());
    if (created()) return;
  }
  fail_io("create", path);
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    names.push_back(it->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

FileLock::FileLock(const fs::path& path, std::chrono::milliseconds timeout) {
  const Stopwatch watch;
  do {
    try {
      file_.emplace(path, O_RDWR | O_CREAT | O_NOFOLLOW);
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
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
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
