#include "cache/disk_cache.hpp"

#include <algorithm>
#include <cerrno>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/error.hpp"
#include "support/log.hpp"
#include "support/permissions.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

using namespace std::chrono_literals;
using std::chrono::system_clock;

constexpr std::uint64_t block = 4096;
constexpr std::size_t tag_digits = 16;
constexpr std::string_view extension = ".fjk";
constexpr std::string_view root_name = "kernels-v1", work_name = "work";

std::uint64_t footprint_of(std::uint64_t bytes) {
  return ((bytes + block - 1) / block + 1) * block;
}

/// The status of `path` itself, if it has this type. Links are never followed, so never deleted
/// through.
std::optional<struct stat> status_if(const fs::path& path, mode_t type) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0 || (status.st_mode & S_IFMT) != type) return std::nullopt;
  return status;
}

system_clock::time_point modified(const struct stat& status) {
  return system_clock::time_point(std::chrono::seconds(status.st_mtim.tv_sec) +
                                  std::chrono::nanoseconds(status.st_mtim.tv_nsec));
}

}  // namespace

std::uint64_t StoredFile::footprint() const { return footprint_of(bytes); }

Entry StoredFile::read() const {
  if (exposure) fail(ErrorKind::io, "{}", exposure->message());
  return Entry::decode(read_file(path, Entry::max_bytes), id, compiler);
}

DiskCache::DiskCache(const fs::path& folder, std::uint64_t capacity,
                     std::chrono::milliseconds lock_timeout)
    : folder_(folder),
      root_(folder / root_name),
      work_(root_ / work_name),
      capacity_(capacity),
      lock_timeout_(lock_timeout) {}

fs::path DiskCache::folder_of(const Digest& id) const {
  const std::string name = hex(id);
  return root_.native() + '/' + name.substr(0, 2) + '/' + name;
}

CheckedPath DiskCache::checked_root() const { return CheckedPath(folder_) / root_name; }

CheckedPath DiskCache::checked_folder_of(const Digest& id) const {
  const std::string name = hex(id);
  return checked_root() / name.substr(0, 2) / name;
}

std::optional<Exposure> DiskCache::exposure() const {
  return (checked_root() / work_name).exposure();
}

std::optional<Exposure> DiskCache::exposure(const Digest& id) const {
  const CheckedPath checked = checked_folder_of(id);
  if (!checked.is_safe()) return checked.exposure();
  for (const StoredFile& file : list(id, checked)) {
    if (file.exposure) return file.exposure;
  }
  return std::nullopt;
}

std::vector<StoredFile> DiskCache::files(const Digest& id) const {
  const CheckedPath checked = checked_folder_of(id);
  std::vector<StoredFile> found = list(id, checked);
  std::erase_if(found, [](const StoredFile& file) { return file.exposure.has_value(); });
  return found;
}

std::vector<StoredFile> DiskCache::list(const Digest& id, const CheckedPath& checked) const {
  std::vector<StoredFile> found;
  if (checked.is_missing()) return found;  // If it is there by now, it may be a stranger's.
  const fs::path folder = folder_of(id);
  for (const std::string& name : list_folder(folder)) {
    const std::string tag = name.substr(0, tag_digits);
    if (name != tag + std::string(extension) || !is_hex(tag)) continue;
    fs::path path = folder / name;
    if (const auto status = status_if(path, S_IFREG)) {
      found.push_back({std::move(path), id, std::stoull(tag, nullptr, 16),
                       static_cast<std::uint64_t>(status->st_size), modified(*status),
                       checked.exposure_of(name, *status)});
    }
  }
  return found;
}

std::vector<StoredFile> DiskCache::scan(std::string_view digits, EmptyFolders empty) const {
  std::vector<StoredFile> found;
  const CheckedPath checked = checked_root();
  for (const std::string& shard : list_folder(root_)) {
    if (shard.size() != 2 || !shard.starts_with(digits.substr(0, 2)) ||
        !status_if(root_ / shard, S_IFDIR))
      continue;
    const CheckedPath checked_shard = checked / shard;
    for (const std::string& name : list_folder(root_ / shard)) {
      const auto id = parse_digest(name);
      if (!id || !name.starts_with(shard) || !name.starts_with(digits) ||
          !status_if(root_ / shard / name, S_IFDIR))
        continue;
      std::vector<StoredFile> builds = list(*id, checked_shard / name);
      if (builds.empty() && empty == EmptyFolders::remove) rmdir(folder_of(*id).c_str());
      std::ranges::move(builds, std::back_inserter(found));
    }
  }
  std::ranges::stable_sort(found, {}, &StoredFile::last_use);
  return found;
}

std::vector<Entry> DiskCache::find(const Key& key) const {
  std::vector<Entry> entries;
  const CheckedPath checked = checked_folder_of(key.id());
  if (!checked.is_safe()) return entries;
  for (const StoredFile& file : list(key.id(), checked)) {
    try {
      entries.push_back(file.read());
      utimensat(AT_FDCWD, file.path.c_str(), nullptr, 0);  // A read-only cache keeps its times.
    } catch (const Error& error) {
      const bool just_evicted = !is_file(file.path);
      if (!just_evicted && !warned_.exchange(true)) {
        log::warn("ignoring the cache entry {}: {}", file.path.string(), error.what());
      }
    }
  }
  return entries;
}

Store::Receipt DiskCache::publish(const Entry& entry) const try {
  put(entry);
  return {Publication::done};
} catch (const Error& error) {
  return {Publication::failed, error.what()};
}

Store::Turn DiskCache::await_turn(const Key& key, const Take& take) const {
  const auto turn = std::make_shared<FileLock>(lock(key.id(), lock_timeout_));
  if (!take(find(key)) && turn->status() == FileLock::Status::timed_out)
    log::info("no longer waiting for another process to compile {}", key.describe());
  return turn->status() == FileLock::Status::held ? turn : nullptr;
}

void DiskCache::create(std::initializer_list<std::string_view> names) const {
  // A stranger may get in between looking and creating, so look again.
  CheckedPath(folder_).refuse_if_exposed();
  create_private_folders(folder_);
  CheckedPath checked(folder_);
  checked.refuse_if_exposed();

  const Permissions permissions = Permissions::for_folders_in(folder_);
  fs::path path = folder_;
  for (const std::string_view name : names) {
    create_folder(path /= name, permissions);
    checked = checked / name;
    checked.refuse_if_exposed();
  }
}

void DiskCache::write(const Entry& entry, const std::string& bytes) const {
  const std::string id = hex(entry.key.id());
  const fs::path folder = folder_of(entry.key.id());
  const std::string name = formatted("{:016x}{}", compiler_tag(entry.binary.compiler), extension);
  for (int attempt = 1;; ++attempt) {
    try {
      create({root_name, work_name});
      create({root_name, id.substr(0, 2), id});
      replace_file(folder / name, bytes, work_, Durability::none,
                   Permissions::for_files_in(folder_));
      return;
    } catch (const Error&) {
      // Another process may have evicted the folder.
      if (checked_folder_of(entry.key.id()).is_safe()) rmdir(folder.c_str());
      if (attempt == 5) throw;
    }
  }
}

File DiskCache::open_ledger() const {
  const fs::path path = root_ / "usage";
  constexpr int flags = O_WRONLY | O_APPEND | O_NOFOLLOW;
  for (int attempt = 1; attempt < 5; ++attempt) {
    if (auto ledger = File::try_open(path, flags)) return std::move(*ledger);
    if (errno == EACCES) unlink(path.c_str());  // It is another user's alone, and only a count.
    if (auto ledger = File::try_open(path, flags | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR)) {
      Permissions::for_files_in(folder_).give_to(*ledger);
      return std::move(*ledger);
    }
    if (errno != EEXIST) fail_io("write", path);
  }
  return {path, flags};
}

void DiskCache::put(const Entry& entry) const {
  const std::string bytes = entry.encode();
  write(entry, bytes);
  if (!swept_.exchange(true)) sweep();

  // Appends are atomic, so the count needs no lock. If it was lost, a scan restores it.
  const File ledger = open_ledger();
  const bool counted = ledger.size() > 0;
  ledger.write(std::string(footprint_of(bytes.size()) / block, '\0'));
  if (!counted || ledger.size() * block > capacity_) recount(Eviction::if_over_cap);
}

std::uint64_t DiskCache::usage() const {
  const auto status = status_if(root_ / "usage", S_IFREG);
  return status ? static_cast<std::uint64_t>(status->st_size) * block : 0;
}

void DiskCache::recount(Eviction eviction) const {
  if (!is_folder(root_)) return;
  create({root_name, work_name});
  // A scan under way may have passed our entry by, so wait for it, and then see if the cap holds.
  const bool was_over = usage() > capacity_;
  const FileLock turn(work_ / "usage.lock", 1s);
  if (turn.status() == FileLock::Status::timed_out) return;
  if (eviction == Eviction::if_over_cap && was_over && usage() <= capacity_) return;

  const File ledger = open_ledger();
  const std::uint64_t before = ledger.size();
  const std::vector<StoredFile> all = scan("", EmptyFolders::remove);
  std::uint64_t total = 0;
  for (const StoredFile& file : all) total += file.footprint();

  // Evicting a fifth at once spreads the cost of the scan over many writes. A count that has only
  // drifted past the cap, with the cache nearly full, would otherwise bring a scan on every write.
  const std::uint64_t goal = capacity_ / 5 * 4;
  if (eviction == Eviction::if_over_cap && std::max(total, before * block) > capacity_) {
    for (const StoredFile& file : all) {
      if (total <= goal || (&file == &all.back() && total <= capacity_)) break;
      remove(file);
      total -= file.footprint();
    }
  }
  const std::uint64_t written_meanwhile = std::max(ledger.size(), before) - before;
  if (ftruncate(ledger.descriptor(), static_cast<off_t>(total / block + written_meanwhile)) != 0) {
    fail_io("write", ledger.path());
  }
}

void DiskCache::remove(const StoredFile& file) {
  if (unlink(file.path.c_str()) != 0 && errno != ENOENT) fail_io("delete", file.path);
  rmdir(file.path.parent_path().c_str());  // Only if it is empty.
  if (file.exposure) rmdir(file.path.parent_path().parent_path().c_str());
}

FileLock DiskCache::lock(const Digest& id, std::chrono::milliseconds timeout) const {
  try {
    create({root_name, work_name});
  } catch (const Error& error) {
    log::debug("{}", error.what());  // put() reports it.
    return {};
  }
  return {work_ / (hex(id) + ".lock"), timeout};
}

std::vector<fs::path> DiskCache::litter() const {
  if (!status_if(work_, S_IFDIR)) return {};
  std::vector<fs::path> found = abandoned_files(work_);
  for (const std::string& name : list_folder(work_)) {
    const fs::path path = work_ / name;
    const bool is_ours = path.extension() == ".lock" &&
                         (path.stem() == "usage" || parse_digest(path.stem().string()));
    if (is_ours && status_if(path, S_IFREG) && !is_locked(path)) found.push_back(path);
  }
  return found;
}

void DiskCache::sweep() const {
  for (const fs::path& path : litter()) {
    if (path.extension() == ".lock") {
      const FileLock taken(path, 0ms);  // Releasing a lock is the one safe way to delete it.
    } else {
      unlink(path.c_str());
    }
  }
}

}  // namespace fusejit
