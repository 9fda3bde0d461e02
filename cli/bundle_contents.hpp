#pragma once

#include <string>
#include <vector>

#include "cache/bundle.hpp"

namespace fusejit::cli {

/// What every command says of a bundle, so that none passes over its host code.
struct BundleContents {
  BundleContents() = default;

  /// Reads only the keys. An entry whose key is damaged counts as a kernel.
  explicit BundleContents(const Bundle& bundle);

  /// "2 kernels for sm_90 and the host code of 1 extension (mine)". `archs` may be empty.
  std::string describe(const std::string& archs = "") const;

  std::size_t kernel_count = 0;
  std::vector<std::string> extensions;  ///< Their names, in order, each once.
};

}  // namespace fusejit::cli
