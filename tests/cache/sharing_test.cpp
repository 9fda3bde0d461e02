// Who may put code into a cache, and whom it serves.
#include <set>

#include "cache/disk_cache.hpp"
#include "tests/cache/samples.hpp"
#include "tests/users.hpp"

namespace fusejit::test {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t roomy = 1 << 20;

bool serves(const fs::path& folder, int number = 1) {
  return !DiskCache(folder, roomy).find(sample_entry(number).key).empty();
}

/// Stores an entry, and finds it again.
std::string put_as(const User& user, const fs::path& folder, int number = 1) {
  return as_user(user, [&] {
    DiskCache(folder, roomy).put(sample_entry(number));
    return serves(folder, number) ? "hit" : "miss";
  });
}

std::string find_as(const User& user, const fs::path& folder) {
  return as_user(user, [&] { return serves(folder) ? "hit" : "miss"; });
}

/// The different modes of all that is in a folder.
std::string modes_in(const fs::path& folder) {
  std::set<std::string> modes;
  for (const auto& item : fs::recursive_directory_iterator(folder)) modes.insert(mode_of(item));
  return join({modes.begin(), modes.end()}, " ");
}

}  // namespace

TEST_CASE("nothing is loaded from or stored in a folder that everybody can write to") {
  const Scratch scratch;
  const fs::path above = new_folder(scratch / "above", 0755);
  const DiskCache cache(new_folder(above / "cache", 0755), roomy);
  const Entry entry = sample_entry(1);
  cache.put(entry);
  fs::create_directory_symlink("above/../above/cache", scratch / "link");
  for (fs::path folder = cache.files()[0].path.parent_path(); folder != scratch.path();
       folder = folder.parent_path()) {
    for (const mode_t mode : {0777U, 0703U, 01777U}) {
      INFO(folder.string(), " ", mode);
      with_mode(folder, mode);
      const bool is_safe = folder == above && mode == 01777;
      CHECK_EQ(serves(cache.folder()), is_safe);
      CHECK_EQ(serves(scratch / "link"), is_safe);
      CHECK_EQ(cache.files(entry.key.id()).size(), is_safe ? 1 : 0);
      if (is_safe) continue;
      CHECK_ERROR(cache.put(entry), io, "every user can write to " + folder.string(), "chmod");
      CHECK_ERROR(cache.files().at(0).read(), io, "every user can write to " + folder.string());
      CHECK_HAS(cache.exposure(entry.key.id()).value().problem, folder.string());
    }
    with_mode(folder, 0755);
    CHECK(serves(scratch / "link"));
  }
  const DiskCache unborn(with_mode(above, 0777) / "new", roomy);
  CHECK_ERROR(unborn.put(entry), io, "chmod +t");
  CHECK(unborn.lock(entry.key.id(), 0ms).status() == FileLock::Status::unsupported);
  CHECK_FALSE(fs::exists(unborn.folder()));
}

TEST_CASE("a link inside a cache does not lead to a folder that everybody can write to") {
  const Scratch scratch;
  const DiskCache cache(scratch / "cache", roomy);
  cache.put(sample_entry(1));
  const fs::path elsewhere = new_folder(scratch / "elsewhere", 0755);
  fs::rename(scratch / "cache/kernels-v1", elsewhere / "moved");
  fs::create_directory_symlink(elsewhere / "moved", scratch / "cache/kernels-v1");
  CHECK(serves(cache.folder()));
  for (const fs::path& folder : {elsewhere, elsewhere / "moved"}) {
    with_mode(folder, 0777);
    CHECK_FALSE(serves(cache.folder()));
    with_mode(folder, 0755);
  }
}

TEST_CASE("an entry that everybody can write to is not loaded and is then replaced") {
  const Scratch scratch;
  const DiskCache cache(new_folder(scratch / "cache", 0755), roomy);
  cache.put(sample_entry(1));
  const fs::path file = with_mode(cache.files()[0].path, 0666);
  CHECK_HAS(stderr_of([&] { CHECK_FALSE(serves(cache.folder())); }), "every user can write to");
  cache.put(sample_entry(1));
  CHECK(serves(cache.folder()));

  // As 0.1.0 left it under umask 000: nobody else can reach it.
  with_mode(with_mode(file, 0666).parent_path(), 0700);
  CHECK(serves(cache.folder()));
}

TEST_CASE("what is created in a cache follows its folder whatever the umask") {
  for (const mode_t mask : {0U, 022U, 077U}) {
    const Scratch scratch;
    const Umask changed(mask);
    const auto modes_after_use = [](const fs::path& folder) {
      const DiskCache cache(folder, roomy);
      const FileLock lock = cache.lock(sample_entry(1).key.id(), 0ms);
      cache.put(sample_entry(1));
      CHECK(serves(folder));
      return modes_in(folder);
    };
    CHECK_EQ(modes_after_use(scratch / "made/by/us"), "600 700");
    CHECK_EQ(modes_in(scratch / "made"), "600 700");
    CHECK_EQ(modes_after_use(new_folder(scratch / "readable", 0755)), "644 755");
    CHECK_EQ(modes_after_use(new_folder(scratch / "shared", 03770)), "2770 660");
  }
}

TEST_CASE("a cache that its owner made readable serves other users") {
  NEEDS_OTHER_USERS();
  const Scratch scratch;
  with_mode(scratch.path(), 0755);
  const fs::path folder = with_owner(new_folder(scratch / "cache", 0755), alice, alice);
  CHECK_EQ(put_as({0}, folder, 2), "hit");  // What root adds becomes the owner's.
  CHECK_EQ(put_as({alice, {}, 077}, folder), "hit");
  CHECK_EQ(find_as({bob}, folder), "hit");
  CHECK_HAS(put_as({bob}, folder, 3), "Permission denied");
  CHECK(serves(folder));
}

TEST_CASE("a user who may not read a cache is told so") {
  NEEDS_OTHER_USERS();
  const Scratch scratch;
  with_mode(scratch.path(), 0755);
  const fs::path folder = scratch / "cache";
  CHECK_EQ(put_as({0}, folder), "hit");
  const auto said = [&] { return DiskCache(folder, 0).exposure().value().message(); };
  CHECK_HAS(as_user({bob}, said), "permission to enter", "chmod -R a+rX " + folder.string());
}

TEST_CASE("what a stranger could have planted is not loaded") {
  NEEDS_OTHER_USERS();
  const Scratch scratch;
  const fs::path tmp = with_mode(scratch.path(), 01777);
  const fs::path theirs = with_owner(new_folder(tmp / "fusejit", 0755), alice, alice);
  CHECK_EQ(put_as({alice}, theirs), "hit");
  CHECK_EQ(find_as({bob}, theirs), "miss");
  CHECK_FALSE(serves(theirs));
  CHECK_HAS(put_as({0}, theirs / "below"), "belongs to user 60001", "FUSEJIT_CACHE_DIR");
  CHECK_FALSE(fs::exists(theirs / "below"));

  const fs::path ours = new_folder(tmp / "root", 0755);
  CHECK_EQ(put_as({0}, ours), "hit");
  CHECK_EQ(find_as({bob}, ours), "hit");
  fs::create_directory_symlink(ours, tmp / "link");
  CHECK_EQ(find_as({bob}, with_owner(tmp / "link", alice, alice)), "miss");

  // Closing a folder does not make good what was put there while it was open.
  fs::remove_all(ours / "kernels-v1");
  fs::rename(theirs / "kernels-v1", ours / "kernels-v1");
  CHECK_FALSE(serves(ours));
  CHECK_HAS(put_as({0}, ours), "kernels-v1 belongs to user 60001", "delete it");
}

TEST_CASE("a group shares a cache's entries and locks and count") {
  NEEDS_OTHER_USERS();
  for (const mode_t mode : {02770U, 0775U}) {
    const Scratch scratch;
    with_mode(scratch.path(), 0755);
    const fs::path folder = with_mode(with_owner(new_folder(scratch / "c", 0), 0, team), mode);
    const User first{alice, {team}, 077}, second{bob, {team}, 022};
    const DiskCache cache(folder, 3 * 8192);
    const Digest id = sample_entry(1).key.id();
    CHECK_EQ(put_as(first, folder), "hit");
    const fs::path file = cache.files()[0].path;
    const auto long_ago = fs::file_time_type::clock::now() - 1h;
    fs::last_write_time(file, long_ago);
    CHECK_EQ(find_as(second, folder), "hit");
    CHECK(fs::last_write_time(file) > long_ago);

    // As a member leaves it who is killed while creating it.
    const fs::path shard = folder / "kernels-v1" / hex(sample_entry(2).key.id()).substr(0, 2);
    with_owner(new_folder(shard, 0700), alice, team);
    CHECK_EQ(put_as(second, folder, 2), "hit");
    CHECK_EQ(cache.usage(), 2 * 8192);

    const auto lock = [&] {
      return cache.lock(id, 0ms).status() == FileLock::Status::timed_out ? "waits" : "goes ahead";
    };
    {
      const FileLock held = cache.lock(id, 0ms);
      CHECK_EQ(as_user(second, lock), "waits");
    }
    as_user(first, [&]() -> std::string {
      const FileLock abandoned = cache.lock(id, 0ms);
      _exit(0);
    });
    CHECK_EQ(cache.litter().size(), 1);

    fs::last_write_time(file, long_ago);
    const auto fill = [&] {
      for (const int number : {3, 4}) cache.put(sample_entry(number));
      return "filled";
    };
    CHECK_EQ(as_user(second, fill), "filled");
    CHECK_FALSE(fs::exists(file.parent_path()));
    CHECK_EQ(cache.usage(), 2 * 8192);
    CHECK(cache.litter().empty());
  }
}

TEST_CASE("a cache that everybody can write to costs one warning and no command trusts it") {
  const Scratch scratch;
  const fs::path folder = new_folder(scratch / "cache", 0755);
  run_probe(scratch, {"launch=8"});
  with_mode(folder, 0777);
  const std::string cure = "chmod -R o-w " + folder.string();
  const Result result = run_probe(scratch, {"launch=8", "launch=16", "launch=8"});
  CHECK_HAS(result.out, "compiles=2 disk_hits=0");
  CHECK_EQ(split(result.err, "\n").size(), 1);
  CHECK_HAS(result.err, "warning", cure);
  for (const char* command : {"ls", "stats", "verify", "clear"}) {
    const Result refused = run_cli(scratch, {"cache", command});
    CHECK_NE(refused.code, 0);
    CHECK_HAS(refused.err, cure);
  }
  CHECK_HAS(run_cli(scratch, {"doctor"}).out, "holds 0 kernels", "every user can write to");
  CHECK_HAS(
      run_cli(scratch, {"warm", "--check", "--arch=90", "--op=rms_norm hidden=8 dtype=bf16"}).err,
      cure);

  with_mode(folder, 0755);
  with_mode(scratch.files("cache", ".fjk").at(0).parent_path().parent_path(), 0777);
  CHECK_HAS(run_cli(scratch, {"cache", "verify", "--repair"}).out, "every user can", "0 intact");
  CHECK_EQ(run_probe(scratch, {"launch=8"}).err, "");
}

}  // namespace fusejit::test
