// Replaces a few of libc's functions in the probe, to fail as PROBE_FAULT says a file system does.
#include <cerrno>
#include <cstdlib>
#include <string_view>

#include <dlfcn.h>
#include <sys/types.h>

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

}  // namespace

extern "C" {

int flock(int descriptor, int operation) {
  if (fault_is("no-locks", ENOLCK)) return -1;
  if (fault_is("useless-locks", 0)) return 0;
  return real(flock, "flock")(descriptor, operation);
}

int rename(const char* from, const char* to) {
  if (fault_is("stale", ESTALE) || fault_is("vanishing", ENOENT) || fault_is("busy", EBUSY))
    return -1;
  return real(rename, "rename")(from, to);
}

int mkdir(const char* path, mode_t mode) {
  return fault_is("read-only", EROFS) ? -1 : real(mkdir, "mkdir")(path, mode);
}

int utimensat(int folder, const char* path, const void* times, int flags) {
  return fault_is("read-only", EROFS) ? -1
                                      : real(utimensat, "utimensat")(folder, path, times, flags);
}

ssize_t write(int descriptor, const void* bytes, size_t size) {
  return descriptor > 2 && fault_is("full", ENOSPC) ? -1
                                                    : real(write, "write")(descriptor, bytes, size);
}

ssize_t pread(int descriptor, void* bytes, size_t size, off_t offset) {
  const ssize_t got = real(pread, "pread")(descriptor, bytes, size, offset);
  const bool is_entry = got >= 4 && std::string_view(static_cast<char*>(bytes), 4) == "FJKE";
  return is_entry && fault_is("stale-reads", ESTALE) ? -1 : got;
}
}
