/// Explains a miss to someone who expected a hit.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/request.hpp"

namespace fusejit {

struct Difference {
  std::string label;
  std::optional<std::string> left, right;  ///< Nothing where a key lacks the field.
};

std::vector<Difference> differences(const Key& left, const Key& right);

/// Names the kernel, the nearest of `available` and how it differs, and the command that adds it.
std::string describe_miss(const Request& request, const std::vector<Key>& available);

}  // namespace fusejit
