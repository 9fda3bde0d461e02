/// NVIDIA's libraries that fusejit can do without.
#pragma once

#include <string>
#include <vector>

#include "support/file.hpp"
#include "support/shared_library.hpp"

namespace fusejit {

struct OptionalLibrary {
  /// Opens the file or folder at `setting` and no other. If that is empty, it takes a copy that is
  /// already loaded, and then looks where it would for NVRTC. Throws if there is none.
  SharedLibrary open(const fs::path& setting) const;

  std::vector<std::string> file_names;  ///< Best first.
  const char* wheel;                    ///< Its folder in site-packages/nvidia, if not cu13.
  const char* advice;
};

}  // namespace fusejit
