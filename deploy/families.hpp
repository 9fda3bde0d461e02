/// What each family of models needs, as transformers builds it and fusejit.patch() runs it.
#pragma once

#include <map>
#include <span>
#include <string_view>
#include <vector>

namespace fusejit {

struct Family {
  std::string_view model_type;

  /// The fields that are read, each with its value in a config that lacks it.
  std::map<std::string_view, std::string_view> defaults;

  /// As `warm --op` takes them, in the model's dtype unless they name one. In braces stands a
  /// field, or a size that deploy/model.cpp works out from the fields.
  std::vector<std::string_view> ops;
};

std::span<const Family> all_families();

/// Gemma 3's one norm that the vision config describes.
const Family& gemma3_vision();

}  // namespace fusejit
