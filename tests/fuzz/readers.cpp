#include "tests/fuzz/readers.hpp"

#include <cstdio>
#include <cstdlib>

#include "cache/bytes.hpp"
#include "deploy/manifest_item.hpp"
#include "fusion/schedule.hpp"

namespace fusejit::test {
namespace {

template <class Read>
bool accepts(Read read) {
  try {
    read();
    return true;
  } catch (const Error&) {
    return false;
  }
}

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s\n", rule);
  std::abort();
}

void put_checksum(std::string& bytes, std::size_t at, std::string_view covered) {
  bytes.replace(at, 8, ByteWriter().u64(checksum(covered)).bytes());
}

}  // namespace

bool fuzz_entry(std::string bytes) {
  if (bytes.size() >= 8) put_checksum(bytes, bytes.size() - 8, bytes.substr(0, bytes.size() - 8));
  std::string written;
  if (!accepts([&] { written = Entry::decode(bytes).encode(); })) return false;
  require(Entry::decode(written).encode() == written, "an entry reads back unchanged");
  return true;
}

bool fuzz_bundle(std::string bytes) {
  if (bytes.size() >= 24)
    put_checksum(bytes, 16, bytes.substr(24, ByteReader(bytes.substr(8, 8)).u64()));
  return accepts([&] {
    const Bundle bundle(bytes, "fuzzed");
    accepts([&] { bundle.manifest(); });
    for (std::size_t i = 0; i < std::min<std::size_t>(bundle.size(), 64); ++i) {
      for (const Bundle::Row& row : bundle.rows(bundle.row(i).id)) {
        accepts([&] {
          require(bundle.entry(row).key.id() == bundle.row(i).id, "a lookup gives its own kernel");
        });
        accepts([&] { require(bundle.key(row).id() == row.id, "a row gives its own key"); });
      }
    }
  });
}

bool fuzz_manifest(const std::string& bytes) {
  std::string written;
  if (!accepts([&] { written = parse_manifest(bytes, "fuzzed", "/dev/null").to_json(); }))
    return false;
  require(Manifest::from_json(written).to_json() == written, "a manifest reads back unchanged");
  return true;
}

bool fuzz_graph(const std::string& bytes) {
  std::optional<fusion::Graph> graph;
  if (!accepts([&] { graph = fusion::Graph::parse(bytes); })) return false;
  require(fusion::Graph::parse(graph->text()).text() == graph->text(),
          "a graph reads back unchanged");
  const auto print = [](const fusion::Graph& its) {
    for (const fusion::TiledBody& kernel : fusion::Schedule(its, true).kernels)
      require(kernel.tiling.block_threads() <= 1024 && !source_of(kernel, "fuzzed", 0).empty(),
              "a block fits");
  };
  return accepts([&] {
    print(*graph);
    const std::vector wanted(graph->inputs.size(), true), given(graph->outputs.size(), true);
    accepts([&] {
      if (const auto backward = gradient(*graph, wanted, given, true).graph) print(*backward);
    });
  });
}

}  // namespace fusejit::test
