#include <sys/xattr.h>

#include "tests/users.hpp"

namespace fusejit::test {
namespace {

constexpr const char* acl_of_access = "system.posix_acl_access";

/// The owner may read and write, Bob may read, and the group has `group_rights`.
std::string acl_for_bob(std::uint16_t group_rights) {
  struct Right {
    std::uint16_t tag, rights;
    std::uint32_t id = UINT32_MAX;
  };
  const std::array<Right, 5> rights{{{1, 6}, {2, 4, bob}, {4, group_rights}, {16, 4}, {32, 0}}};
  return std::string("\2\0\0\0", 4).append(reinterpret_cast<const char*>(&rights), sizeof rights);
}

void set_acl(const fs::path& path, const char* kind, const std::string& acl) {
  REQUIRE_EQ(setxattr(path.c_str(), kind, acl.data(), acl.size(), 0), 0);
}

std::string acl_of(const fs::path& path) {
  std::string acl(256, '\0');
  const ssize_t size = getxattr(path.c_str(), acl_of_access, acl.data(), acl.size());
  return acl.substr(0, static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
}

std::string save_as(const User& user, const fs::path& path) {
  return as_user(user, [&] {
    save_file(path, "new", Durability::none);
    return slurp(path);
  });
}

}  // namespace

TEST_CASE("a rewritten file keeps its mode and a new one follows the umask") {
  const Scratch scratch;
  const Umask mask(027);
  for (const mode_t mode : {0600U, 0444U, 0664U, 0755U}) {
    const fs::path path = with_mode(scratch.write(std::to_string(mode), "old"), mode);
    save_file(path, "new", Durability::flushed);
    CHECK_EQ(slurp(path), "new");
    CHECK_EQ(mode_of(path), formatted("{:o}", mode));
  }
  save_file(scratch / "new", "new", Durability::none);
  CHECK_EQ(mode_of(scratch / "new"), "640");
}

TEST_CASE("saving writes through links and chains of them and dangling ones") {
  const Scratch scratch;
  const fs::path real = with_mode(scratch.write("far/away/real", "old"), 0600);
  fs::create_directory_symlink("far/away", scratch / "shortcut");
  fs::create_symlink("../away/real", scratch / "far/away/second");
  fs::create_symlink("shortcut/second", scratch / "first");
  save_file(scratch / "first", "new", Durability::none);
  CHECK_EQ(slurp(real), "new");
  CHECK_EQ(mode_of(real), "600");
  fs::remove(real);
  replace_file(scratch / "first", "again", scratch.path(), Durability::none);
  CHECK_EQ(slurp(real), "again");
  CHECK(fs::is_symlink(scratch / "first"));
  CHECK(fs::is_symlink(scratch / "far/away/second"));

  fs::create_symlink("loop", scratch / "loop");
  CHECK_ERROR(save_file(scratch / "loop", "", Durability::none), io, "loop", "symbolic links");
  REQUIRE_EQ(mkfifo((scratch / "pipe").c_str(), 0600), 0);
  fs::create_symlink("pipe", scratch / "to-pipe");
  CHECK_ERROR(save_file(scratch / "to-pipe", "", Durability::none), io, "not a regular file");
  CHECK(fs::is_fifo(scratch / "to-pipe"));
}

TEST_CASE("a rewritten file keeps its owner and group as far as allowed") {
  NEEDS_OTHER_USERS();
  const Scratch scratch;
  with_mode(scratch.path(), 0777);
  const fs::path path = with_owner(with_mode(scratch.write("f", ""), 0660), alice, team);
  const auto permissions = [&] {
    return formatted("{}:{} {}", stat_of(path).st_uid, stat_of(path).st_gid, mode_of(path));
  };
  save_file(path, "by root", Durability::none);
  CHECK_EQ(permissions(), "60001:60100 660");
  CHECK_EQ(save_as({bob, {team}, 077}, path), "new");
  CHECK_EQ(permissions(), "60002:60100 660");
  // Carol's own group does not get what the team had.
  CHECK_EQ(save_as({carol}, path), "new");
  CHECK_EQ(permissions(), "60003:60003 600");
}

TEST_CASE("a rewritten file keeps its ACL and gains none") {
  NEEDS_OTHER_USERS();
  const Scratch scratch;
  with_mode(scratch.path(), 0777);
  const fs::path listed = scratch.write("listed", "");
  const fs::path plain = with_mode(scratch.write("plain", ""), 0640);
  set_acl(listed, acl_of_access, acl_for_bob(4));
  set_acl(scratch.path(), "system.posix_acl_default", acl_for_bob(0));
  for (const fs::path& path : {listed, plain}) save_file(path, "new", Durability::none);
  CHECK(acl_of(listed) == acl_for_bob(4));
  CHECK_EQ(acl_of(plain), "");
  CHECK_EQ(mode_of(plain), "640");
  CHECK_EQ(save_as({carol}, listed), "new");
  CHECK(acl_of(listed) == acl_for_bob(0));
}

TEST_CASE("pack keeps the modes and links of a bundle and a depfile") {
  const Scratch scratch;
  for (const std::string name : {"k.fjb", "k.d"})
    fs::create_symlink(with_mode(scratch.write("real/" + name, ""), 0600), scratch / name);
  const Result result = run_cli(scratch, {"pack", "--op", "act_and_mul width=8 dtype=fp32",
                                          "--arch", "90", "-o", "k.fjb", "--depfile", "k.d"});
  CHECK_EQ(result.code, 0);
  for (const std::string name : {"k.fjb", "k.d"}) {
    CHECK(fs::is_symlink(scratch / name));
    CHECK_EQ(mode_of(scratch / "real" / name), "600");
    CHECK_FALSE(fs::is_empty(scratch / name));
  }
}

}  // namespace fusejit::test
