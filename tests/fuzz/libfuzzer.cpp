// libFuzzer's entry point, for `./dev fuzz`. FUZZ_READER chooses the reader.
#include <cstdint>

#include "support/process.hpp"
#include "tests/fuzz/readers.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const std::string reader = fusejit::environment("FUZZ_READER").value_or("manifest");
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  if (reader == "entry") {
    fusejit::test::fuzz_entry(bytes);
  } else if (reader == "bundle") {
    fusejit::test::fuzz_bundle(bytes);
  } else if (reader == "graph") {
    fusejit::test::fuzz_graph(bytes);
  } else {
    fusejit::test::fuzz_manifest(bytes);
  }
  return 0;
}
