/// Adding to a manifest that a person wrote.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fusejit {

/// An element for one of a manifest's lists.
struct ManifestElement {
  std::string_view list;  ///< "arch", "ops", "kernels" or "extensions".
  std::string json;
  int version = 1;  ///< The first of the format that has it.
};

/// The manifest `text` with `elements` added, and nothing else changed but a version that is too
/// low. A kernel that differs from another only in its parameters joins that one.
std::string with_elements(std::string_view text, const std::vector<ManifestElement>& elements);

}  // namespace fusejit
