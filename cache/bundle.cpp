// The bundle format, version 1. Integers are little-endian, strings are as in an entry, and
// checksums are XXH3-64.
//
//   bundle   = header table manifest entry*
//   header   = "FJKB" version:u32 table_size:u64 table_checksum:u64
//   table    = length:u64 manifest_size:u64 manifest_checksum:u64 writer:string index:string
//   index    = row*                                     sorted by id, then by compiler
//   row      = id:byte{32} compiler:u64 offset:u64 size:u32
//   manifest = byte*                                    JSON, with users' sources inside
//
// `length` is the whole file's, and offsets count from its start. Each entry has its own checksum,
// so every byte is covered by one. Readers skip bytes after the table's fields that they know.
#include "cache/bundle.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include <sys/stat.h>

#include "cache/bytes.hpp"
#include "support/process.hpp"

namespace fusejit {
namespace {

constexpr std::string_view bundle_magic = "FJKB";
constexpr std::uint32_t bundle_version = 1;
constexpr std::uint64_t header_size = 24;
constexpr std::size_t row_size = 52;

std::string_view bytes_of(const Digest& id) {
  return {reinterpret_cast<const char*>(id.data()), id.size()};
}

/// Opens the file, unless some Bundle has it open. While it is, no other file can get its inode.
std::shared_ptr<const File> open_once(const fs::path& path) {
  auto file = std::make_shared<const File>(File::for_reading(path));
  struct stat status{};
  if (fstat(file->descriptor(), &status) != 0) fail_io("read", path);

  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  static auto& opened = *new std::map<std::pair<dev_t, ino_t>, std::weak_ptr<const File>>;
  const std::scoped_lock lock(mutex);
  std::weak_ptr<const File>& known = opened[{status.st_dev, status.st_ino}];
  if (auto earlier = known.lock()) return earlier;
  known = file;
  std::erase_if(opened, [](const auto& each) { return each.second.expired(); });
  return file;
}

}  // namespace

std::string Bundle::encode(std::vector<std::string> entries, std::string_view manifest,
                           std::string_view writer) {
  std::map<std::pair<Digest, std::uint64_t>, std::string> sorted;
  for (std::string& bytes : entries) {
    const Entry entry = Entry::decode(bytes);
    std::string& kept = sorted[{entry.key.id(), compiler_tag(entry.binary.compiler)}];
    if (kept.empty() || bytes < kept) kept = std::move(bytes);
  }

  const std::uint64_t table_size = 3 * 8 + 4 + writer.size() + 4 + sorted.size() * row_size;
  std::uint64_t offset = header_size + table_size + manifest.size();
  ByteWriter index;
  for (const auto& [place, bytes] : sorted) {
    index.raw(bytes_of(place.first))
        .u64(place.second)
        .u64(offset)
        .u32(static_cast<std::uint32_t>(bytes.size()));
    offset += bytes.size();
  }
  ByteWriter table;
  table.u64(offset)
      .u64(manifest.size())
      .u64(checksum(manifest))
      .string(writer)
      .string(index.bytes());

  ByteWriter out;
  out.raw(bundle_magic).u32(bundle_version).u64(table_size).u64(checksum(table.bytes()));
  out.raw(table.bytes()).raw(manifest);
  for (const auto& [place, bytes] : sorted) out.raw(bytes);
  return out.take();
}

bool Bundle::is_bundle(const fs::path& path) {
  return fusejit::is_file(path) &&
         File::for_reading(path).read(0, bundle_magic.size()) == bundle_magic;
}

// Read, not mapped: a mapped file that someone truncates kills the process.
Bundle::Bundle(const fs::path& path) : name_(path), file_(open_once(path)), length_(file_->size()) {
  read_table();
}

Bundle::Bundle(std::string_view memory, std::string name)
    : name_(std::move(name)), memory_(memory), length_(memory.size()) {
  read_table();
}

std::string Bundle::read(std::uint64_t offset, std::uint64_t size) const {
  if (offset > length_ || size > length_ - offset) fail(ErrorKind::format, "it is cut short");
  return file_ ? file_->read(offset, size) : std::string(memory_.substr(offset, size));
}

void Bundle::read_table() {
  within(name_, [this] {
    const std::string header = read(0, std::min(header_size, length_));
    if (!header.starts_with(bundle_magic)) fail(ErrorKind::format, "it is not a bundle");
    ByteReader in(std::string_view(header).substr(bundle_magic.size()));
    if (const std::uint32_t found = in.u32(); found != bundle_version) {
      fail(ErrorKind::format, "its format is version {}; upgrade fusejit to read it", found);
    }
    table_ = read(header_size, in.u64());
    if (in.u64() != checksum(table_)) fail(ErrorKind::format, "its index is damaged");

    ByteReader table(table_);
    if (const std::uint64_t written = table.u64(); written != length_) {
      fail(ErrorKind::format, "it has {} bytes, but was written with {}", length_, written);
    }
    manifest_offset_ = header_size + table_.size();
    manifest_size_ = table.u64();
    manifest_checksum_ = table.u64();
    writer_ = table.string();
    const std::string_view index = table.string();
    if (index.size() % row_size != 0) fail(ErrorKind::format, "its index is damaged");
    index_begin_ = static_cast<std::size_t>(index.data() - table_.data());
    index_size_ = index.size();
  });
}

std::size_t Bundle::size() const { return index_size_ / row_size; }

Bundle::Row Bundle::row(std::size_t index) const {
  ByteReader in(std::string_view(table_).substr(index_begin_ + index * row_size, row_size));
  Digest id;
  std::ranges::copy(in.raw(id.size()), id.begin());
  return {id, in.u64(), in.u64(), in.u32()};
}

std::vector<Bundle::Row> Bundle::rows(const Digest& id) const {
  std::size_t first = 0;
  for (std::size_t last = size(); first < last;) {
    const std::size_t middle = first + (last - first) / 2;
    if (row(middle).id < id) {
      first = middle + 1;
    } else {
      last = middle;
    }
  }
  std::vector<Row> found;
  for (; first < size() && row(first).id == id; ++first) found.push_back(row(first));
  return found;
}

Entry Bundle::entry(const Row& row) const {
  return within(formatted("{}: entry {}", name_, hex(row.id).substr(0, 12)),
                [&] { return Entry::decode(read(row.offset, row.size), row.id, row.compiler); });
}

Key Bundle::key(const Row& row) const {
  return within(formatted("{}: entry {}", name_, hex(row.id).substr(0, 12)), [&] {
    const std::uint32_t size = Entry::key_size(read(row.offset, Entry::head_size));
    Key key = Key::decode(read(row.offset + Entry::head_size, std::min(size, row.size)));
    if (key.id() != row.id) fail(ErrorKind::format, "its key is damaged");
    return key;
  });
}

std::string Bundle::manifest() const {
  return within(name_, [this] {
    std::string text = read(manifest_offset_, manifest_size_);
    if (checksum(text) != manifest_checksum_) fail(ErrorKind::format, "its manifest is damaged");
    return text;
  });
}

}  // namespace fusejit
