#pragma once

#include "jit/toolchain.hpp"

namespace fusejit {

/// A driver runs cubins from NVRTC of its own major version or older.
struct DriverLimit {
  int cuda_major = 0;  ///< 0 where no driver is involved.

  bool admits(const CompilerId& compiler) const {
    return cuda_major == 0 || compiler.major <= cuda_major;
  }

  /// Throws, naming the cure, unless the driver runs what `toolchain` builds.
  void check(const Toolchain& toolchain) const;
};

/// find_toolchain(), but it passes over an NVRTC that is too new for this machine's driver if
/// another is not. It does not initialise CUDA.
Toolchain find_toolchain_for_driver(const fs::path& setting);

}  // namespace fusejit
