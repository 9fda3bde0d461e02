#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cache/entry.hpp"
#include "support/file.hpp"

namespace fusejit {

/// A read-only file of entries, with an index and the manifest that they were built from. Opening
/// it reads just the index. Any number of threads may use it. All the Bundles of one file share a
/// descriptor.
class Bundle {
 public:
  /// An entry's place.
  struct Row {
    Digest id;
    std::uint64_t compiler;
    std::uint64_t offset;
    std::uint32_t size;
  };

  /// Both throw ErrorKind::format if the index is damaged or the length is wrong.
  explicit Bundle(const fs::path& path);
  Bundle(std::string_view memory, std::string name);  ///< `memory` must outlive it.

  /// Whether the file starts as a bundle does.
  static bool is_bundle(const fs::path& path);

  /// The bytes of a bundle of encoded entries. They depend on neither the entries' order nor their
  /// repeats.
  static std::string encode(std::vector<std::string> entries, std::string_view manifest,
                            std::string_view writer);

  /// Its path, or what stands for it in messages.
  const std::string& name() const { return name_; }
  bool is_file() const { return file_ != nullptr; }

  /// Identifies the fusejit whose templates the entries were built from.
  const std::string& writer() const { return writer_; }

  std::size_t size() const;
  Row row(std::size_t index) const;
  std::vector<Row> rows(const Digest& id) const;

  /// These throw ErrorKind::format for damage in what they read.
  Entry entry(const Row& row) const;
  Key key(const Row& row) const;  ///< Reads none of the code.
  std::string manifest() const;

 private:
  std::string read(std::uint64_t offset, std::uint64_t size) const;
  void read_table();

  std::string name_;
  std::shared_ptr<const File> file_;
  std::string_view memory_;
  std::uint64_t length_;
  std::string table_;
  std::size_t index_begin_ = 0, index_size_ = 0;  ///< Within table_.
  std::string writer_;
  std::uint64_t manifest_offset_ = 0, manifest_size_ = 0, manifest_checksum_ = 0;
};

}  // namespace fusejit
