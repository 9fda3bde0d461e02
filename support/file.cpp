#include "support/file.hpp"

#include <algorithm>
#include <cerrno>
#include <memory>

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/error.hpp"

namespace fusejit {
namespace {

int open_descriptor(const fs::path& path, int flags, unsigned mode) {
  return static_cast<int>(
      TEMP_FAILURE_RETRY(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode)));
}

/// Throws if it is not a regular file.
std::uint64_t regular_size(const File& file) {
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0) fail_io("read", file.path());
  if (!S_ISREG(status.st_mode)) {
    fail(ErrorKind::io, "cannot read {}: it is not a regular file", file.path().string());
  }
  return static_cast<std::uint64_t>(status.st_size);
}

}  // namespace

void fail_io(std::string_view action, const fs::path& path) {
  const std::string reason = std::generic_category().message(errno);
  fail(ErrorKind::io, "cannot {} {}: {}", action, path.string(), reason);
}

File::File(fs::path path, int flags, unsigned mode)
    : path_(std::move(path)), descriptor_(open_descriptor(path_, flags, mode)) {
  if (descriptor_ < 0) fail_io("open", path_);
}

std::optional<File> File::try_open(const fs::path& path, int flags, unsigned mode) {
  const int descriptor = open_descriptor(path, flags, mode);
  if (descriptor < 0) return std::nullopt;
  return File(descriptor, path);
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::for_reading(const fs::path& path) {
  File file(path, O_RDONLY);
  regular_size(file);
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

void File::write(std::uint64_t offset, std::string_view bytes) const {
  if (lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0) fail_io("write", path_);
  write(bytes);
}

void File::flush() const {
  if (fdatasync(descriptor_) != 0) fail_io("write", path_);
}

void File::close() {
  if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) fail_io("write", path_);
}

std::string read_file(const fs::path& path, std::uint64_t limit) {
  const File file(path, O_RDONLY);
  const std::uint64_t size = regular_size(file);
  if (size > limit) {
    fail(ErrorKind::io, "cannot read {}: it has {} bytes, and the limit is {}", path.string(), size,
         limit);
  }
  return file.read(0, size);
}

fs::path link_target(const fs::path& path) {
  std::error_code error;
  fs::path target = path;
  if (!fs::is_symlink(target, error)) return target;
  // The kernel refuses a loop, and can refuse a link that a stranger has left in a sticky folder.
  if (faccessat(AT_FDCWD, path.c_str(), F_OK, AT_EACCESS) != 0 && errno != ENOENT)
    fail_io("follow the link", path);
  for (int links = 0; links < max_links; ++links) {
    const fs::path next = fs::read_symlink(target, error);
    if (error) break;
    target = target.parent_path() / next;
  }
  return target;
}

fs::path parent_folder(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  const auto close = [](DIR* opened) { closedir(opened); };
  const std::unique_ptr<DIR, decltype(close)> listing(opendir(folder.c_str()), close);
  while (const dirent* item = listing ? readdir(listing.get()) : nullptr) {
    const std::string_view name = item->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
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

}  // namespace fusejit
