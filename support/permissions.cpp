#include "support/permissions.hpp"

#include <cerrno>
#include <cstring>

#include <endian.h>
#include <fcntl.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "support/error.hpp"

namespace fusejit {
namespace {

constexpr const char* access_acl = "system.posix_acl_access";
constexpr const char* default_acl = "system.posix_acl_default";

std::string read_acl(const fs::path& path, const char* kind) {
  if (getxattr(path.c_str(), kind, nullptr, 0) <= 0) return "";
  std::string acl(1 << 16, '\0');  // The most that an attribute holds.
  const ssize_t size = getxattr(path.c_str(), kind, acl.data(), acl.size());
  if (size < 0) fail_io("read the permissions of", path);
  return acl.substr(0, static_cast<std::size_t>(size));
}

/// `acl` with the entry for `tag` cut down to the rights in `allowed`.
std::string limited(std::string acl, int tag, mode_t allowed) {
  posix_acl_xattr_entry entry{};
  for (std::size_t at = sizeof(posix_acl_xattr_header); at + sizeof entry <= acl.size();
       at += sizeof entry) {
    std::memcpy(&entry, &acl[at], sizeof entry);
    if (le16toh(entry.e_tag) == tag) entry.e_perm &= htole16(static_cast<std::uint16_t>(allowed));
    std::memcpy(&acl[at], &entry, sizeof entry);
  }
  return acl;
}

}  // namespace

std::optional<Permissions> Permissions::of_file(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) {
    if (errno == ENOENT) return std::nullopt;
    fail_io("write", path);
  }
  if (!S_ISREG(status.st_mode))
    fail(ErrorKind::io, "cannot write {}: it is not a regular file", path.string());
  return Permissions(status.st_uid, status.st_gid, status.st_mode & ACCESSPERMS,
                     read_acl(path, access_acl));
}

Permissions Permissions::for_folders_in(const fs::path& folder) {
  struct stat status{};
  if (stat(folder.c_str(), &status) != 0) fail_io("open", folder);
  std::string acl = read_acl(folder, default_acl);
  if (acl.empty()) acl = read_acl(folder, access_acl);
  const mode_t mode = S_IRWXU | (status.st_mode & (S_ISGID | S_IRWXG | S_IROTH | S_IXOTH));
  return {status.st_uid, status.st_gid, mode, limited(std::move(acl), ACL_OTHER, mode & S_IRWXO)};
}

Permissions Permissions::for_files_in(const fs::path& folder) {
  Permissions permissions = for_folders_in(folder);
  permissions.mode_ &= DEFFILEMODE;
  return permissions;
}

Permissions Permissions::without_group() const {
  const mode_t everybody = mode_ & S_IRWXO;
  // Beside an ACL, the mode's bits for the group are the limit for all whom the ACL names.
  if (!acl_.empty()) return {owner_, group_, mode_, limited(acl_, ACL_GROUP_OBJ, everybody)};
  return {owner_, group_, mode_ & (S_IRWXU | everybody << 3 | S_IRWXO), ""};
}

void Permissions::give_to(const File& file) const {
  const int descriptor = file.descriptor();
  const bool has_group = fchown(descriptor, static_cast<uid_t>(-1), group_) == 0;
  const Permissions given = has_group ? *this : without_group();

  // The file may have inherited an ACL from its folder, which a wider mode would bring into force.
  const bool has_acl = given.acl_.empty() ? fgetxattr(descriptor, access_acl, nullptr, 0) <= 0 ||
                                                fremovexattr(descriptor, access_acl) == 0
                                          : fsetxattr(descriptor, access_acl, given.acl_.data(),
                                                      given.acl_.size(), 0) == 0;
  fchmod(descriptor, has_acl ? given.mode_ : given.mode_ & S_IRWXU);

  // Last, since only the owner may do the rest. Only root may give a file away.
  std::ignore = fchown(descriptor, owner_, static_cast<gid_t>(-1));
}

void create_private_folders(const fs::path& path) {
  const auto created = [&] { return mkdir(path.c_str(), S_IRWXU) == 0 || errno == EEXIST; };
  if (created()) return;
  if (errno == ENOENT && path.has_parent_path() && path.parent_path() != path) {
    create_private_folders(path.parent_path());
    if (created()) return;
  }
  fail_io("create", path);
}

void create_folder(const fs::path& path, const Permissions& permissions) {
  if (faccessat(AT_FDCWD, path.c_str(), W_OK | X_OK, AT_EACCESS) == 0) return;
  // Another user who was killed between the two steps below left it closed, and empty.
  if (errno == EACCES) rmdir(path.c_str());
  if (mkdir(path.c_str(), S_IRWXU) == 0) {
    permissions.give_to(File(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
  } else if (errno != EEXIST) {
    fail_io("create", path);
  }
}

}  // namespace fusejit
