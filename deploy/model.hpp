#pragma once

#include <optional>
#include <vector>

#include "fusejit/dtype.hpp"
#include "fusejit/error.hpp"
#include "support/file.hpp"

namespace fusejit {

/// The Hugging Face config that `path` is or holds. Empty if it is some other kind of file.
fs::path model_config_at(const fs::path& path);

/// Whether it is multimodal, and Manifest::from_model would list only its text model's kernels.
bool lists_only_text(const fs::path& path);

/// The types that it may run in on a GPU. `chosen` takes the place of its config's own.
std::vector<DType> model_dtypes(const fs::path& path, std::optional<DType> chosen);

/// deploy/families.json does not describe the model, but tracing it may.
struct UnlistedModel : Error {
  explicit UnlistedModel(const std::string& message)
      : Error(ErrorKind::invalid_argument, message) {}
};

}  // namespace fusejit
