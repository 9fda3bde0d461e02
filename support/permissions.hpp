#pragma once

#include <optional>
#include <string>

#include <sys/types.h>

#include "support/file.hpp"

namespace fusejit {

/// Who may use a file: its owner, group, mode and access control list.
class Permissions {
 public:
  /// Those of the regular file at `path`, or nothing if there is none yet.
  static std::optional<Permissions> of_file(const fs::path& path);

  /// What opens a new file or folder to the users of `folder`, whatever the umask. The exception is
  /// that it never lets everybody write.
  static Permissions for_files_in(const fs::path& folder);
  static Permissions for_folders_in(const fs::path& folder);

  /// Sets them as far as this user and the file system allow, and falls short only on the closed
  /// side. `file` should be new, and closed to all but its owner.
  void give_to(const File& file) const;

 private:
  Permissions(uid_t owner, gid_t group, mode_t mode, std::string acl)
      : owner_(owner), group_(group), mode_(mode), acl_(std::move(acl)) {}

  /// For a file that stays in another group, whose members may do only what everybody may.
  Permissions without_group() const;

  uid_t owner_;
  gid_t group_;
  mode_t mode_;
  std::string acl_;  ///< As the kernel encodes it. Empty if the mode says all.
};

/// Creates the missing folders of `path`, for their owner alone.
void create_private_folders(const fs::path& path);

/// Creates one folder, unless it is there.
void create_folder(const fs::path& path, const Permissions& permissions);

}  // namespace fusejit
