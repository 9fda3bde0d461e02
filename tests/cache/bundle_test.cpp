#include "cache/bundle.hpp"

#include "tests/cache/samples.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {

TEST_CASE("a bundle finds each build and is the same in any order") {
  std::vector<std::string> entries;
  for (int i = 0; i < 50; ++i) entries.push_back(sample_entry(i).encode());
  Entry second_build = sample_entry(7);
  second_build.binary.compiler.minor = 1;
  entries.push_back(second_build.encode());
  const std::string bytes = Bundle::encode(entries, "{}", "writer");
  entries.push_back(entries[3]);
  std::ranges::reverse(entries);
  CHECK(Bundle::encode(entries, "{}", "writer") == bytes);

  const Bundle bundle(bytes, "b");
  CHECK_EQ(bundle.size(), 51);
  CHECK_EQ(bundle.manifest(), "{}");
  CHECK_EQ(bundle.writer(), "writer");
  for (int i = 0; i < 60; ++i) {
    const auto rows = bundle.rows(sample_entry(i).key.id());
    CHECK_EQ(rows.size(), i == 7 ? 2 : i < 50 ? 1 : 0);
    for (const Bundle::Row& row : rows)
      CHECK_EQ(bundle.entry(row).key["param N"], std::to_string(i));
  }
}

TEST_CASE("every truncation and bit flip of a bundle is caught") {
  const std::string bytes =
      Bundle::encode({sample_entry(1).encode(), sample_entry(2).encode()}, "{}", "writer");
  const auto read_all = [](const std::string& memory) {
    const Bundle bundle(memory, "b");
    bundle.manifest();
    for (std::size_t i = 0; i < bundle.size(); ++i) bundle.entry(bundle.row(i));
  };
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    CHECK_ERROR(read_all(bytes.substr(0, i)), format, "b: ");
    std::string flipped = bytes;
    flipped[i] = static_cast<char>(flipped[i] ^ (1 << (i % 8)));
    CHECK_ERROR(read_all(flipped), format, "b: ");
  }
  CHECK_ERROR(read_all(bytes + 'x'), format, "written with");

  const std::size_t size = sample_entry(1).encode().size();
  std::string swapped = bytes;
  std::rotate(swapped.end() - static_cast<long>(2 * size), swapped.end() - static_cast<long>(size),
              swapped.end());
  CHECK_ERROR(read_all(swapped), format, "another kernel");
}

}  // namespace fusejit::test
