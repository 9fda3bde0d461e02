#include <cstdio>
#include <cstdlib>

#include "tests/gpu/harness.hpp"
#include "tests/runner.hpp"

int main(int argc, char** argv) {
  fusejit::test::clear_settings();
  // Streams that stand for ranks must not share one of the GPU's queues.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  const auto given = [&](std::string_view start) {
    return std::any_of(argv, argv + argc,
                       [&](std::string_view word) { return word.starts_with(start); });
  };
  // Cases that need a process in which CUDA is untouched are skipped, until another case runs them.
  int count = 0;
  if (!given("--list") && !given("--no-skip") &&
      (cudaGetDeviceCount(&count) != cudaSuccess || count == 0)) {
    std::puts("skipped: there is no GPU");
    return fusejit::test::skipped;
  }
  return fusejit::test::run_cases(argc, argv);
}
