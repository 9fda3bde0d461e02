/// Finds NVRTC and the toolkit's headers, and identifies them, all without loading NVRTC.
#pragma once

#include <string>
#include <vector>

#include "support/binary.hpp"
#include "support/file.hpp"

namespace fusejit {

struct Toolchain {
  fs::path library;
  fs::path builtins;  ///< libnvrtc-builtins, which NVRTC does not find beside itself.
  std::string found_by;
  std::vector<fs::path> include_dirs;  ///< Empty if there are no toolkit headers.
  bool has_all_headers = false;
  CompilerId id;

  std::string how_to_get_headers() const;

  /// Built-in kernels read no toolkit header, so the headers are no part of their compiler.
  CompilerId id_for(bool builtin) const {
    return {id.major, id.minor, id.build, builtin ? 0 : id.headers};
  }
};

/// A library, or a folder that may hold one.
struct SearchPlace {
  std::string kind;
  fs::path path;
};

/// Where NVIDIA's libraries get installed. `wheel` is one's folder in site-packages/nvidia.
std::vector<SearchPlace> install_places(std::string_view wheel);

/// In order: a copy already loaded, pip's wheels, conda, CUDA_HOME, the system.
std::vector<SearchPlace> default_search_places();

inline constexpr int newest_nvrtc_major = 13;

/// The first supported NVRTC in `places`, up to a major version. The error lists each place and
/// what was wrong with it.
Toolchain find_toolchain(const std::vector<SearchPlace>& places,
                         int newest_major = newest_nvrtc_major);

/// The NVRTC at `setting` and no other; if that is empty, the first in the default places.
Toolchain find_toolchain(const fs::path& setting, int newest_major = newest_nvrtc_major);

}  // namespace fusejit
