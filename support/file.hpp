/// Files, with failures as ErrorKind::io that name the path and the system's reason.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace fusejit {

namespace fs = std::filesystem;

class Permissions;

/// An open file descriptor.
class File {
 public:
  /// `flags` are open(2)'s. A new file gets `mode` less the umask.
  File(fs::path path, int flags, unsigned mode = 0666);
  File(File&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&&) = delete;
  ~File();

  /// Like the constructor, but leaves a failure in errno.
  static std::optional<File> try_open(const fs::path& path, int flags, unsigned mode = 0666);

  /// Opens a regular file. Anything else, such as a pipe that would block, is an error.
  static File for_reading(const fs::path& path);

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  std::uint64_t size() const;

  /// Up to `count` bytes from `offset`; fewer only at the end of the file.
  std::string read(std::uint64_t offset, std::size_t count) const;
  void write(std::string_view bytes) const;
  void write(std::uint64_t offset, std::string_view bytes) const;

  /// Waits until what was written would survive a power cut.
  void flush() const;

  /// Closes now, to hear of a write error that the file system held back.
  void close();

 private:
  File(int descriptor, fs::path path) : path_(std::move(path)), descriptor_(descriptor) {}

  fs::path path_;
  int descriptor_;
};

/// Throws for the failure in errno.
[[noreturn]] void fail_io(std::string_view action, const fs::path& path);

/// The whole of a regular file, which may hold at most `limit` bytes.
std::string read_file(const fs::path& path, std::uint64_t limit);

/// Whether a replaced file must survive a power cut, and not just the end of the process.
enum class Durability { none, flushed };

/// Readers see the old contents of `path` or the new, never a part. The bytes are staged in a
/// folder on the same file system, as .fusejit-(random).tmp, which is locked while it is written.
/// Symbolic links are followed, and the file keeps its permissions.
void replace_file(const fs::path& path, std::string_view bytes, const fs::path& staging_folder,
                  Durability durability);

/// Likewise for a file of fusejit's own, which takes the place of whatever has its name.
void replace_file(const fs::path& path, std::string_view bytes, const fs::path& staging_folder,
                  Durability durability, const Permissions& permissions);

/// The name of a staged file. `token` is 16 hexadecimal digits.
fs::path staged_path(const fs::path& folder, std::string_view token);

/// The staged files in a folder whose writers were killed.
std::vector<fs::path> abandoned_files(const fs::path& folder);
void remove_abandoned_files(const fs::path& folder);

/// replace_file() for a user's own folder, which it clears of abandoned files first.
void save_file(const fs::path& path, std::string_view bytes, Durability durability);

/// Whether some process holds a lock on the file.
bool is_locked(const fs::path& path);

/// The most symbolic links that Linux follows in one path.
inline constexpr int max_links = 40;

/// The file that writing to `path` changes or creates: itself, or the end of its chain of links.
fs::path link_target(const fs::path& path);

/// The folder that holds `path`, which is "." for a bare name.
fs::path parent_folder(const fs::path& path);

/// The names in a folder, sorted; none if it cannot be read.
std::vector<std::string> list_folder(const fs::path& folder);

bool is_file(const fs::path& path);
bool is_folder(const fs::path& path);

/// A lock that the kernel holds on a file, so that it ends with its process. The file exists only
/// while the lock is held, and is open to the users of its folder.
class FileLock {
 public:
  enum class Status { held, timed_out, unsupported };

  /// One that is unsupported.
  FileLock() = default;
  FileLock(const fs::path& path, std::chrono::milliseconds timeout);
  FileLock(FileLock&&) = default;
  FileLock& operator=(FileLock&&) = delete;
  ~FileLock();

  Status status() const { return status_; }

 private:
  std::optional<File> file_;
  Status status_ = Status::unsupported;
};

}  // namespace fusejit
