/// A cache holds code, so nothing is loaded from a place that a stranger could have written to.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <sys/stat.h>

#include "support/file.hpp"

namespace fusejit {

/// How a stranger could get code into a cache, and what ends that.
struct Exposure {
  std::string problem;
  std::string cure;

  std::string message() const;
};

/// A path in a cache, followed from the root with one lstat for each name, through symbolic links
/// too. It is exposed if
///
/// - everybody can write to it, or to a folder of the cache above it;
/// - it leads through a folder that everybody can write to, unless that is sticky and the next name
///   belongs to this user, to root or to the folder's owner;
/// - it is inside the cache, and its owner has no right to write there.
///
/// No stranger can change a path that exists and is not exposed, so it is safe to use afterwards.
class CheckedPath {
 public:
  explicit CheckedPath(const fs::path& cache_folder);

  /// What is inside an exposed folder is exposed too.
  friend CheckedPath operator/(CheckedPath folder, std::string_view name);

  bool is_safe() const { return exists_ && !exposure_; }
  bool is_missing() const { return !exists_ && !exposure_; }
  const std::optional<Exposure>& exposure() const { return exposure_; }

  /// Throws ErrorKind::io if it is exposed.
  void refuse_if_exposed() const;

  /// The exposure of what is in this folder under `name`, and has this status by lstat.
  std::optional<Exposure> exposure_of(std::string_view name, const struct stat& status) const;

 private:
  void follow(std::string_view path);
  void enter(std::string_view name, bool is_in_cache);
  void move_to(std::string real);
  void check_folder();
  std::string folder() const { return real_.empty() ? "/" : real_; }

  std::string real_;  ///< Without links. Empty for the root.
  struct stat status_{};
  uid_t user_;
  uid_t cache_owner_ = 0;
  int links_ = 0;
  bool exists_ = true;
  std::optional<Exposure> exposure_;
};

}  // namespace fusejit
