/// The disk store, shared by any number of threads and processes.
///
///     kernels-v1/ab/abcd...(id)/0123...(compiler tag).fjk     an entry; its mtime is its last use
///     kernels-v1/work/(id).lock, .fusejit-(random).tmp        compiles and writes in progress
///     kernels-v1/usage                                        its length counts the blocks in use
///
/// Correctness rests on atomic renames and checksums alone. Locks only save duplicate work, and
/// nothing is ever deleted unless its name and place fit the patterns above.
///
/// What is created inside takes the permissions of the cache folder, which is private if fusejit
/// creates it. Nothing is loaded from, or stored in, a place that is exposed to strangers.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include "cache/checked_path.hpp"
#include "cache/store.hpp"
#include "support/file.hpp"

namespace fusejit {

/// An entry's file, not yet read.
struct StoredFile {
  fs::path path;
  Digest id;
  std::uint64_t compiler;
  std::uint64_t bytes;
  std::chrono::system_clock::time_point last_use;
  std::optional<Exposure> exposure;

  /// What counts against the cap: whole blocks, and one more for the file's folder.
  std::uint64_t footprint() const;

  /// Does not count as a use. Throws if the file is damaged or exposed.
  Entry read() const;
};

class DiskCache final : public Store {
 public:
  /// Touches nothing until it is used. `lock_timeout` bounds a wait for a turn.
  DiskCache(const fs::path& folder, std::uint64_t capacity,
            std::chrono::milliseconds lock_timeout = {});

  /// Marks what it finds as used. An exposed folder is a plain miss, which publish() then explains.
  std::vector<Entry> find(const Key& key) const override;
  Receipt publish(const Entry& entry) const override;
  Turn await_turn(const Key& key, const Take& take) const override;

  /// Stores an entry or throws, then evicts the least recently used if the cap is passed.
  void put(const Entry& entry) const;

  /// The lock that a turn holds. Go ahead whatever its status.
  FileLock lock(const Digest& id, std::chrono::milliseconds timeout) const;

  /// Why the cache as a whole cannot be used, or why a kernel is not loaded from it.
  std::optional<Exposure> exposure() const;
  std::optional<Exposure> exposure(const Digest& id) const;

  /// The files that find() would read.
  std::vector<StoredFile> files(const Digest& id) const;

  /// All files, exposed ones too, least recently used first.
  std::vector<StoredFile> files() const { return files_starting(""); }

  /// Likewise, of the kernels whose ids start with these hexadecimal digits.
  std::vector<StoredFile> files_starting(std::string_view digits) const {
    return scan(digits, EmptyFolders::keep);
  }

  /// Throws if the file is still there afterwards. Follow a series of these with recount().
  static void remove(const StoredFile& file);

  enum class Eviction { none, if_over_cap };

  /// Scans the cache to correct the usage count. Eviction goes down to 80% of the cap.
  void recount(Eviction eviction) const;

  /// What killed processes left behind: locks and temporary files that nobody holds.
  std::vector<fs::path> litter() const;
  void sweep() const;

  /// The count kept in `usage`, in bytes.
  std::uint64_t usage() const;

  const fs::path& folder() const { return folder_; }
  std::uint64_t capacity() const { return capacity_; }

 private:
  /// A process that is killed as it writes or evicts an entry leaves its folder empty.
  enum class EmptyFolders { keep, remove };

  std::vector<StoredFile> scan(std::string_view digits, EmptyFolders empty) const;
  std::vector<StoredFile> list(const Digest& id, const CheckedPath& checked) const;
  fs::path folder_of(const Digest& id) const;
  CheckedPath checked_root() const;
  CheckedPath checked_folder_of(const Digest& id) const;

  /// Creates the cache folder, and each of `names` inside the one before. Throws if any is exposed.
  void create(std::initializer_list<std::string_view> names) const;
  File open_ledger() const;
  void write(const Entry& entry, const std::string& bytes) const;

  fs::path folder_;
  fs::path root_;
  fs::path work_;
  std::uint64_t capacity_;
  std::chrono::milliseconds lock_timeout_;
  mutable std::atomic<bool> warned_ = false;
  mutable std::atomic<bool> swept_ = false;
};

}  // namespace fusejit
