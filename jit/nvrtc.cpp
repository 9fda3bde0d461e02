#include "jit/nvrtc.hpp"

#include <map>
#include <mutex>

#include "support/log.hpp"
#include "support/process.hpp"

namespace fusejit {

const Nvrtc& Nvrtc::open(const Toolchain& toolchain) {
  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  static auto& opened = *new std::map<fs::path, const Nvrtc*>;

  const std::scoped_lock lock(mutex);
  const Nvrtc*& nvrtc = opened[toolchain.library];
  if (nvrtc == nullptr) {
    const auto load = [](const fs::path& path) {
      return SharedLibrary(path, ErrorKind::no_compiler,
                           "reinstall NVRTC, or set FUSEJIT_NVRTC to a working copy");
    };
    load(toolchain.builtins);
    nvrtc = new Nvrtc{load(toolchain.library)};
    ExitBarrier::precede_destructors();
    log::info("loaded {} from {}", toolchain.id.name(), toolchain.library.string());
  }
  return *nvrtc;
}

std::vector<int> Nvrtc::architectures() const {
  int count = 0;
  check(arch_count(&count));
  std::vector<int> numbers(static_cast<std::size_t>(count));
  check(archs(numbers.data()));
  return numbers;
}

void Nvrtc::check(nvrtcResult result) const {
  if (result != NVRTC_SUCCESS) fail(ErrorKind::compile, "NVRTC failed: {}", error_string(result));
}

}  // namespace fusejit
