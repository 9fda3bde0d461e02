/// The disk store, shared by any number of threads and processes.
///
///     kernels-v1/ab/abcd...(id)/0123...(compiler tag).fjk     an entry; its mtime is its last use
///     kernels-v1/work/(id).lock, .fusejit-(random).tmp        compiles and writes in progress
///     kernels-v1/usage                                        its length counts the blocks in use
///
/// Correctness rests on atomic renames and checksums alone. Locks only save duplicate work, and
/// nothing is ever deleted unless its name and place fit the patterns above.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include "cache/entry.hpp"
#include "support/file.hpp"

namespace fusejit {

/// An entry's file, not yet read.
struct StoredFile {
  fs::path path;
  Digest id;
  std::uint64_t compiler;
  std::uint64_t bytes;
  std::chrono::system_clock::time_point last_use;

  /// What counts against the cap: whole blocks, and one more for the file's folder.
  std::uint64_t footprint() const;

  /// Does not count as a use.
  Entry read() const;
};

class DiskCache {
 public:
  /// Touches nothing until it is used.
  DiskCache(const fs::path& folder, std::uint64_t capacity);

  /// Every intact build of a kernel, marked as used. Never throws: a damaged or unreadable file is
  /// left out, with one warning.
  std::vector<Entry> find(const Digest& id) const;

  /// Stores an entry, then evicts the least recently used if the cap is passed.
  void put(const Entry& entry) const;

  /// Claims the right to compile a kernel. Go ahead whatever the lock's status.
  FileLock lock(const Digest& id, std::chrono::milliseconds timeout) const;

  /// The files of one kernel, or of all, least recently used first.
  std::vector<StoredFile> files(const Digest& id) const;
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
  fs::path folder_of(const Digest& id) const;
  void write(const Entry& entry, const std::string& bytes) const;

  fs::path folder_;
  fs::path root_;
  fs::path work_;
  std::uint64_t capacity_;
  mutable std::atomic<bool> warned_ = false;
  mutable std::atomic<bool> swept_ = false;
};

}  // namespace fusejit
