/// The families of models in deploy/families.json.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace fusejit {

struct Family {
  std::map<std::string, std::string> defaults;
  std::vector<std::string> ops;
};

/// By their model_type. A part of a model, such as "gemma3 vision", has a space in its name.
const std::map<std::string, Family>& all_families();

}  // namespace fusejit
