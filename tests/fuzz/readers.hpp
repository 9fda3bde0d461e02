/// Feeds untrusted bytes to each reader. A reader may refuse them with an Error, and nothing else;
/// what it accepts must be written and read back unchanged.
#pragma once

#include <string>

namespace fusejit::test {

/// Each returns whether the input was accepted, and aborts if a rule is broken. The checksums are
/// made right first, so that changes reach the code behind them.
bool fuzz_entry(std::string bytes);
bool fuzz_bundle(std::string bytes);
bool fuzz_manifest(const std::string& bytes);
bool fuzz_graph(const std::string& bytes);

}  // namespace fusejit::test
