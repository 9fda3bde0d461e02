/// Explains a miss to someone who expected a hit.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/request.hpp"
#include "runtime/stores.hpp"

namespace fusejit {

struct Difference {
  std::string label;
  std::optional<std::string> left, right;  ///< Nothing where a key lacks the field.
};

std::vector<Difference> differences(const Key& left, const Key& right);

/// A field's value for a message: a digest cut short, or "(none)".
std::string abridged(const std::optional<std::string>& value);

/// Names the kernel, the nearest of `available` and how it differs, and the command that adds it:
/// to a bundle if there is one, or else to the cache. Stale bundles come first, and alone if
/// rebuilding one is enough.
std::string describe_miss(const Request& request, const std::vector<Key>& available,
                          const BundleSet& bundles);

/// Lines, each after a line break, about the stores that may have it but could not be read.
std::string describe_unread(const Stores& stores);

}  // namespace fusejit
