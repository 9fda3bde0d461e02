// Replaces a few of libc's functions in the probe, to fail as PROBE_FAULT says a file system does.
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

namespace {

bool fault_is(std::string_view name, int error) {
  const char* fault = std::getenv("PROBE_FAULT");
  if (fault == nullptr || fault != name) return false;
  errno = error;
  return true;
}

template <class Function>
Function* real(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

std::string path_of(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

/// By descriptor.
constinit std::array<std::atomic<bool>, 1024> holds_a_lock{};
constinit std::array<std::atomic<bool>, 1024> was_written{};

bool is_locked(const std::string& path, int for_operation) {
  const int other = open(path.c_str(), O_RDONLY | O_NONBLOCK);
  const bool locked = other >= 0 && real(flock, "flock")(other, for_operation | LOCK_NB) != 0;
  real(close, "close")(other);
  return locked;
}

/// SMB lets only the descriptor that holds a lock use the file.
bool is_locked_out(int descriptor, int for_operation) {
  return fault_is("mandatory-locks", 0) && !holds_a_lock.at(static_cast<std::size_t>(descriptor)) &&
         is_locked(path_of(descriptor), for_operation) && fault_is("mandatory-locks", EACCES);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved.
extern "C" {

int flock(int descriptor, int operation) {
  if (fault_is("no-locks", ENOLCK)) return -1;
  if (fault_is("useless-locks", 0)) return 0;
  const int result = real(flock, "flock")(descriptor, operation);
  holds_a_lock.at(static_cast<std::size_t>(descriptor)) = result == 0 && operation != LOCK_UN;
  return result;
}

int close(int descriptor) {
  const auto index = static_cast<std::size_t>(descriptor);
  if (index >= was_written.size()) return real(close, "close")(descriptor);
  holds_a_lock[index] = false;
  const bool has_news = was_written[index].exchange(false);
  const int result = real(close, "close")(descriptor);
  return has_news && fault_is("late-errors", EDQUOT) ? -1 : result;
}

int fchown(int descriptor, uid_t owner, gid_t group) {
  struct stat status{};
  if (fault_is("spy", 0) && fstat(descriptor, &status) == 0)
    std::fprintf(stderr, "mode %o\n", status.st_mode & ALLPERMS);
  return real(fchown, "fchown")(descriptor, owner, group);
}

int rename(const char* from, const char* to) {
  if (fault_is("stale", ESTALE) || fault_is("vanishing", ENOENT) || fault_is("busy", EBUSY))
    return -1;
  if (fault_is("mandatory-locks", 0) && is_locked(from, LOCK_SH))
    std::fprintf(stderr, "readers of %s would be locked out\n", to);
  return real(rename, "rename")(from, to);
}

int mkdir(const char* path, mode_t mode) {
  return fault_is("read-only", EROFS) ? -1 : real(mkdir, "mkdir")(path, mode);
}

int utimensat(int folder, const char* path, const timespec times[2], int flags) {
  return fault_is("read-only", EROFS) ? -1
                                      : real(utimensat, "utimensat")(folder, path, times, flags);
}

ssize_t write(int descriptor, const void* bytes, size_t size) {
  if (descriptor <= 2) return real(write, "write")(descriptor, bytes, size);
  if (fault_is("full", ENOSPC) || is_locked_out(descriptor, LOCK_EX)) return -1;
  static constinit std::atomic<int> writes = 0;
  if (fault_is("killed-in-write-" + std::to_string(++writes), 0)) {
    // A kill can part a write between pages, which two aligned bytes never span.
    real(write, "write")(descriptor, bytes, size / 4 * 2);
    raise(SIGKILL);
  }
  was_written.at(static_cast<std::size_t>(descriptor)) = true;
  return real(write, "write")(descriptor, bytes, size);
}

ssize_t pread(int descriptor, void* bytes, size_t size, off_t offset) {
  if (is_locked_out(descriptor, LOCK_SH)) return -1;
  const ssize_t got = real(pread, "pread")(descriptor, bytes, size, offset);
  const bool is_entry = got >= 4 && std::string_view(static_cast<char*>(bytes), 4) == "FJKE";
  return is_entry && fault_is("stale-reads", ESTALE) ? -1 : got;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
