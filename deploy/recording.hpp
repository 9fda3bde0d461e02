#pragma once

#include <chrono>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <sys/stat.h>

#include "deploy/manifest_editor.hpp"
#include "deploy/manifest_item.hpp"
#include "deploy/manifest_room.hpp"

namespace fusejit {

/// A manifest file that this process adds to, as others may. The file is whole after each addition.
///
/// The first few additions rewrite it. After those, a rewrite leaves Rooms that grow with the file,
/// and the next ones go there, so the total cost is linear. tidy() takes the Rooms out again.
class Recording {
 public:
  explicit Recording(fs::path path) : given_path_(std::move(path)) {}

  /// Adds `latest`. If the file has been replaced, adds the rest of `all` too, which mends an
  /// update that was lost. Returns false if it had to write without the lock.
  bool add(const Manifest& latest, const Manifest& all, std::chrono::milliseconds lock_timeout);

  void tidy();

  /// Whether enough has been added since the last tidy() to pay for another.
  bool is_worth_tidying() const { return added_ * 8 >= contents_.manifest.size(); }

 private:
  FileLock take_turn();
  void load();
  bool catch_up();
  bool has_an_edited_source(const Manifest& manifest) const;
  bool is_outdated(const ManifestItem& item) const;
  void note(const ManifestElement& element);
  std::vector<ManifestElement> missing_from(const Manifest& manifest, const Manifest& latest) const;
  bool write_in_room(const ManifestElement& element);
  bool is_in_fixed_form(const std::string& text) const;
  void rewrite(const std::vector<ManifestElement>& added, bool leave_room);
  void remember(std::string text, ManifestContents contents);

  const fs::path given_path_;
  fs::path path_;  ///< Past any symbolic links.
  std::chrono::milliseconds lock_timeout_{};

  /// The file when it was last read whole or written; nothing if it must be read again.
  std::optional<struct stat> status_;
  std::string text_;
  ManifestContents contents_;
  std::vector<Room> rooms_;
  std::set<std::string> once_referred_to_;  ///< By sources_of().

  int rewrites_ = 0;
  std::size_t added_ = 0;
  bool needs_tidying_ = false;
};

}  // namespace fusejit
