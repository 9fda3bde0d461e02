// A program that never compiles. The build packs kernels.json, on a machine that needs no GPU, and
// links the bundle in. At run time it needs no NVRTC, no toolkit and no writable folder.
#include <cmath>
#include <cstdint>
#include <cstdio>

#include <fusejit/fusejit.hpp>

#include "../device_vector.hpp"
#include "kernel_bundle.hpp"
#include "widen_source.hpp"

namespace {

constexpr std::size_t width = 1024;

/// Normalises rows that alternate between 3 and -3, which gives 1 and -1.
bool run(const fusejit::Engine& engine, const fusejit::Kernel& widen, std::size_t rows) {
  std::vector<std::uint16_t> threes(rows * width);
  for (std::size_t i = 0; i < threes.size(); ++i) threes[i] = i % 2 == 0 ? 0x4040 : 0xc040;
  const DeviceVector x(threes);
  const DeviceVector out(std::vector<float>(threes.size()));

  const fusejit::Tensor tensor{x.data(), fusejit::DType::bf16, {rows, width}};
  fusejit::rms_norm(engine, nullptr, tensor, tensor, std::nullopt, {.eps = 1e-5f});
  widen.launch({.grid = rows, .block = 256}, out.data(), x.data());

  for (std::size_t i = 0; const float value : out.to_host()) {
    if (value != (i++ % 2 == 0 ? 1.0f : -1.0f)) return false;
  }
  return true;
}

}  // namespace

int main() try {
  fusejit::Engine engine({.cache_size = 0, .compile = fusejit::CompileMode::off});
  engine.add_bundle(kernel_bundle());
  // The source still says which kernel is meant: if it differed from what was packed, it would
  // miss.
  const fusejit::Kernel widen = engine.kernel({widen_source, "widen.cu"}, "widen", {{"N", width}});

  if (!has_gpu()) {
    std::printf("found %s for sm_90 in the bundle; there is no GPU, so nothing was launched\n",
                widen.compile("sm_90").symbol.c_str());
    return 0;
  }
  const bool correct = run(engine, widen, 1) && run(engine, widen, 333);
  const fusejit::Counters counters = engine.counters();
  std::printf("%lu kernels from the bundle, %lu compiled; result %s\n", counters.bundle_hits,
              counters.compiles, correct ? "correct" : "WRONG");
  return correct ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
