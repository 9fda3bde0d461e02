#include "cache/bytes.hpp"
#include "tests/cache/samples.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

/// `entry` after an edit, with its checksum made right again.
std::string resealed(std::string entry, const std::function<void(std::string&)>& edit) {
  entry.resize(entry.size() - 8);
  edit(entry);
  return ByteWriter().raw(entry).u64(checksum(entry)).take();
}

}  // namespace

TEST_CASE("fields cannot run into each other") {
  CHECK(Key({Field{"ab", "c"}}).id() != Key({Field{"a", "bc"}}).id());
  CHECK(Key({{"a", "b"}, {"c", "d"}}).id() != Key({Field{"a", "bcd"}}).id());
  CHECK(Key({Field{"a", "b"}}).id() == sha256(std::string("\1\0\0\0a\1\0\0\0b", 10)));
}

TEST_CASE("an entry reads back as it was written") {
  const Entry entry = Entry::decode(sample_entry(7).encode());
  CHECK_EQ(entry.encode(), sample_entry(7).encode());
  CHECK_EQ(entry.key["param N"], "7");
  CHECK_EQ(entry.binary.resources.registers, 17);
  CHECK_EQ(entry.binary.resources.spill_bytes, 4);
  CHECK(entry.binary.compiler == CompilerId{13, 0, "abcd", 13000});
  CHECK_EQ(entry.sources.at(0).value, "text");
  CHECK(entry.compile_time == std::chrono::microseconds(1234));
}

TEST_CASE("an entry keeps the mark of a refusal") {
  Entry entry = sample_entry(7);
  CHECK_FALSE(Entry::decode(entry.encode()).is_refusal);
  entry.is_refusal = true;
  CHECK(Entry::decode(entry.encode()).is_refusal);
}

TEST_CASE("every truncation and bit flip of an entry is caught") {
  const std::string bytes = sample_entry(1).encode();
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    CHECK_ERROR(Entry::decode(bytes.substr(0, i)), format);
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = bytes;
      flipped[i] = static_cast<char>(flipped[i] ^ (1 << bit));
      CHECK_ERROR(Entry::decode(flipped), format);
    }
  }
}

TEST_CASE("unknown sections are skipped and unknown versions are not") {
  const std::string bytes = sample_entry(1).encode();
  const auto extend = [](std::string& body) {
    body += ByteWriter().u32(999).string("later").bytes();
  };
  CHECK_EQ(Entry::decode(resealed(bytes, extend)).encode(), bytes);
  CHECK_ERROR(Entry::decode(resealed(bytes, [](std::string& body) { body[4] = 2; })), format,
              "version 2");
  CHECK_ERROR(Entry::decode(resealed(bytes, [](std::string& body) { body.resize(8); })), format,
              "required");
}

}  // namespace fusejit::test
