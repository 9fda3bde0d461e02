#pragma once

#include "support/file.hpp"

namespace fusejit {

/// The Hugging Face config that `path` is or holds. Empty if it is some other kind of file.
fs::path model_config_at(const fs::path& path);

}  // namespace fusejit
