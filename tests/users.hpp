/// Acting as other users, and reading permissions.
#pragma once

#include <fcntl.h>
#include <grp.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/helpers.hpp"
#include "tests/runner.hpp"

#define NEEDS_OTHER_USERS() \
  if (!::fusejit::test::can_become_others()) SKIP("this process cannot become other users")

namespace fusejit::test {

struct User {
  uid_t id;  ///< Of its own group too.
  std::vector<gid_t> groups = {};
  mode_t mask = 022;
};

inline constexpr uid_t alice = 60'001, bob = 60'002, carol = 60'003;
inline constexpr gid_t team = 60'100;

inline bool become(const User& user) {
  umask(user.mask);
  return setgroups(user.groups.size(), user.groups.data()) == 0 && setgid(user.id) == 0 &&
         setuid(user.id) == 0;
}

inline bool succeeds(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

inline bool can_become_others() {
  const pid_t child = fork();
  if (child == 0) _exit(become({alice, {team}}) ? 0 : 1);
  return succeeds(child);
}

/// Runs `work` in a child. Gives what it logged, and then what it returned or threw.
inline std::string as_user(const User& user, const std::function<std::string()>& work) {
  return stderr_of([&] {
    const pid_t child = fork();
    if (child != 0) {
      CHECK(succeeds(child));
      return;
    }
    std::string result;
    try {
      result = become(user) ? work() : "cannot become the user";
    } catch (const std::exception& error) {
      result = error.what();
    }
    _exit(write(STDERR_FILENO, result.data(), result.size()) < 0 ? 1 : 0);
  });
}

class Umask {
 public:
  explicit Umask(mode_t mask) : before_(umask(mask)) {}
  Umask(const Umask&) = delete;
  Umask& operator=(const Umask&) = delete;
  ~Umask() { umask(before_); }

 private:
  mode_t before_;
};

inline struct stat stat_of(const fs::path& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) fail_io("open", path);
  return status;
}

/// "644".
inline std::string mode_of(const fs::path& path) {
  return formatted("{:o}", stat_of(path).st_mode & ALLPERMS);
}

inline fs::path with_mode(const fs::path& path, mode_t mode) {
  if (chmod(path.c_str(), mode) != 0) fail_io("change", path);
  return path;
}

inline fs::path with_owner(const fs::path& path, uid_t owner, gid_t group) {
  if (lchown(path.c_str(), owner, group) != 0) fail_io("change", path);
  return path;
}

inline fs::path new_folder(const fs::path& path, mode_t mode) {
  fs::create_directory(path);
  return with_mode(path, mode);
}

}  // namespace fusejit::test
