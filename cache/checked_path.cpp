#include "cache/checked_path.hpp"

#include <cerrno>

#include <unistd.h>

#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

bool is_open_to_all(const struct stat& status) { return (status.st_mode & S_IWOTH) != 0; }

Exposure open_to_all(const std::string& path) {
  return {"every user can write to " + path, "run chmod -R o-w " + shell_word(path)};
}

}  // namespace

std::string Exposure::message() const {
  return formatted("{}, so no code is loaded from there; {}", problem, cure);
}

CheckedPath::CheckedPath(const fs::path& cache_folder) : user_(geteuid()) {
  std::error_code error;
  follow(cache_folder.is_absolute() ? cache_folder.native()
                                    : fs::absolute(cache_folder, error).native());
  if (error) exists_ = false;
  cache_owner_ = status_.st_uid;
  check_folder();
  if (exposure_) exposure_->cure += ", or set FUSEJIT_CACHE_DIR to a folder of your own";
}

CheckedPath operator/(CheckedPath folder, std::string_view name) {
  folder.enter(name, true);
  folder.check_folder();
  return folder;
}

void CheckedPath::refuse_if_exposed() const {
  if (exposure_) fail(ErrorKind::io, "{}", exposure_->message());
}

std::optional<Exposure> CheckedPath::exposure_of(std::string_view name,
                                                 const struct stat& status) const {
  if (exposure_) return exposure_;
  const auto path = [&] { return formatted("{}/{}", real_, name); };

  // It may be left from a time when everybody could write here.
  const uid_t owner = status.st_uid;
  const bool is_for_a_group = (status_.st_mode & (S_IWGRP | S_ISGID)) != 0;
  if (owner != user_ && owner != 0 && owner != status_.st_uid && owner != cache_owner_ &&
      !is_for_a_group) {
    return Exposure{
        formatted("{} belongs to user {}, who may not write to {}", path(), owner, real_),
        formatted("delete it, or if you trust that user run chown -hR {} {}", cache_owner_,
                  shell_word(path()))};
  }
  // A file's own mode opens it to nobody who cannot enter its folder.
  const bool can_be_entered = (status_.st_mode & (S_IXGRP | S_IXOTH)) != 0;
  if (S_ISREG(status.st_mode) && is_open_to_all(status) && can_be_entered)
    return open_to_all(path());
  return std::nullopt;
}

void CheckedPath::check_folder() {
  if (!is_safe() || !S_ISDIR(status_.st_mode) || !is_open_to_all(status_)) return;
  exposure_ = open_to_all(folder());
  if ((status_.st_mode & S_ISVTX) != 0)  // It may be /tmp itself.
    exposure_->cure = "if it holds nothing but the cache, " + exposure_->cure;
}

void CheckedPath::follow(std::string_view path) {
  if (path.starts_with('/')) move_to("");
  for (const std::string& name : split(path, "/")) enter(name, false);
}

void CheckedPath::move_to(std::string real) {
  real_ = std::move(real);
  exists_ = stat(folder().c_str(), &status_) == 0;
}

void CheckedPath::enter(std::string_view name, bool is_in_cache) {
  if (!is_safe() || name == ".") return;
  if (name == "..") return move_to(real_.substr(0, real_.rfind('/')));
  std::string path;
  path.reserve(real_.size() + 1 + name.size());
  path.append(real_).append("/").append(name);

  const bool is_public = S_ISDIR(status_.st_mode) && is_open_to_all(status_);
  if (is_public && (status_.st_mode & S_ISVTX) == 0) {
    exposure_ = {formatted("every user can write to {}, and so replace {}", folder(), path),
                 formatted("run chmod o-w {0} or chmod +t {0}", shell_word(folder()))};
    return;
  }
  struct stat status{};
  exists_ = lstat(path.c_str(), &status) == 0;
  if (!exists_ && errno == EACCES) {
    exposure_ = {formatted("permission to enter {} is denied", folder()),
                 formatted("have its owner run chmod {}a+rX {}", is_in_cache ? "-R " : "",
                           shell_word(folder()))};
  }
  if (!exists_) return;
  const uid_t owner = status.st_uid;
  if (is_public && owner != user_ && owner != 0 && owner != status_.st_uid) {
    exposure_ = {formatted("{} belongs to user {}, and any user could have made it", path, owner),
                 "if you trust that user, move it to where not everybody can write"};
  } else if (is_in_cache) {
    exposure_ = exposure_of(name, status);
  }
  if (exposure_) return;

  if (S_ISLNK(status.st_mode)) {
    std::error_code error;
    const fs::path target = fs::read_symlink(path, error);
    exists_ = !error && ++links_ <= max_links;
    if (exists_) follow(target.native());
  } else {
    real_ = std::move(path);
    status_ = status;
  }
}

}  // namespace fusejit
