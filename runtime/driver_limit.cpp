#include "runtime/driver_limit.hpp"

#include "runtime/driver.hpp"

namespace fusejit {

void DriverLimit::check(const Toolchain& toolchain) const {
  if (!admits(toolchain.id)) {
    fail(ErrorKind::no_compiler,
         "the driver supports CUDA {0} and cannot run what {1} ({2}) builds. Upgrade the driver, "
         "or install NVRTC {0} (pip install nvidia-cuda-nvrtc-cu{0}) and set FUSEJIT_NVRTC to it",
         cuda_major, toolchain.id.name(), toolchain.library.string());
  }
}

Toolchain find_toolchain_for_driver(const fs::path& setting) {
  Toolchain first = find_toolchain(setting);
  const auto suits_driver = [&] {
    return DriverLimit{Driver::installed_version() / 1000}.admits(first.id);
  };
  if (Driver::is_open() && suits_driver()) return first;
  try {
    Toolchain older = find_toolchain(setting, first.id.major - 1);
    // The driver is loaded only now that there is a choice.
    return suits_driver() ? first : older;
  } catch (const Error&) {
    return first;  // There is no other, or no driver.
  }
}

}  // namespace fusejit
