// What each loaded kernel costs the process and the GPU, with the driver's share included.
#include <cstdio>
#include <fstream>

#include <fusejit/fusejit.hpp>
#include <unistd.h>

#include "device_vector.hpp"

namespace {

using namespace fusejit;

constexpr int widths = 250, kernels = 2 * widths;  // Aligned and not.

Manifest norms(int first, int count) {
  Manifest manifest;
  for (int i = first; i < first + count; ++i)
    manifest.add_op("rms_norm dtype=bf16 hidden=" + std::to_string(64 * i));
  return manifest;
}

std::pair<double, double> host_and_device_bytes() {
  double mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  std::size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total));
  return {resident * getpagesize(), static_cast<double>(total - free)};
}

}  // namespace

int main() try {
  const Engine engine;
  // NVRTC's freed memory would hide the growth.
  if (const WarmReport report = warm(engine, norms(1, widths + 1)); report.compiled > 0) {
    std::puts("the cache is warm now; run this again");
    return 0;
  }
  preload(engine, norms(1, 1));
  const auto [host_before, device_before] = host_and_device_bytes();
  preload(engine, norms(2, widths));
  const auto [host, device] = host_and_device_bytes();
  std::printf("each of %d kernels: %.1f KiB of the host's memory, %.1f KiB of the GPU's\n", kernels,
              (host - host_before) / kernels / 1024, (device - device_before) / kernels / 1024);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
