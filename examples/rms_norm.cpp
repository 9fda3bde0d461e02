// Calls a built-in op on memory and a stream from the CUDA runtime API, and checks the result.
// Run it twice: the first process compiles the kernel, and the second finds it on disk.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>

#include <fusejit/fusejit.hpp>

#include "device_vector.hpp"

namespace {

constexpr std::size_t rows = 32;
constexpr std::size_t hidden = 4096;
constexpr float eps = 1e-5f;

template <class Work>
double milliseconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

std::vector<float> random_values(std::size_t count) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

bool is_correct(const std::vector<float>& out, const std::vector<float>& x,
                const std::vector<float>& weight) {
  for (std::size_t first = 0; first < x.size(); first += hidden) {
    double squares = 0;
    for (std::size_t i = 0; i < hidden; ++i) squares += std::pow(x[first + i], 2);
    for (std::size_t i = 0; i < hidden; ++i) {
      const double expected = x[first + i] / std::sqrt(squares / hidden + eps) * weight[i];
      if (!(std::abs(out[first + i] - expected) <= 1e-6 * std::abs(expected))) return false;
    }
  }
  return true;
}

int run_on_gpu(const fusejit::Engine& engine) {
  const std::vector<float> x = random_values(rows * hidden);
  const std::vector<float> weight = random_values(hidden);
  const DeviceVector device_x(x), device_weight(weight), device_out(std::vector<float>(x.size()));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));

  using fusejit::DType;
  const fusejit::Tensor out{device_out.data(), DType::fp32, {rows, hidden}};
  const fusejit::ConstTensor in{device_x.data(), DType::fp32, {rows, hidden}};
  const fusejit::ConstTensor scale{device_weight.data(), DType::fp32, {hidden}};
  const auto call = [&](int times) {
    for (int i = 0; i < times; ++i) fusejit::rms_norm(engine, stream, out, in, scale, {.eps = eps});
    check(cudaStreamSynchronize(stream));
  };

  const double first = milliseconds([&] { call(1); });
  const double thousand = milliseconds([&] { call(1000); });
  const bool correct = is_correct(device_out.to_host(), x, weight);
  check(cudaStreamDestroy(stream));
  std::printf("%s first call %.2f ms; hot call %.2f us; result %s\n",
              engine.counters().compiles > 0 ? "cold:" : "disk:", first, thousand,
              correct ? "correct" : "WRONG");
  return correct ? 0 : 1;
}

int compile_only(const fusejit::Engine& engine) {
  fusejit::Manifest manifest;
  manifest.add_op("rms_norm hidden=4096 dtype=fp32 eps=1e-5");
  fusejit::WarmReport report;
  const double time = milliseconds([&] { report = warm(engine, manifest, {.archs = {"sm_90"}}); });
  for (const auto& failure : report.failures) std::fprintf(stderr, "%s\n", failure.message.c_str());
  std::printf(
      "%s %zu kernels compiled and %zu found on disk for sm_90 in %.2f ms; "
      "there is no GPU, so nothing was launched\n",
      report.compiled > 0 ? "cold:" : "disk:", report.compiled, report.cached, time);
  return report.failures.empty() ? 0 : 1;
}

}  // namespace

int main() try {
  const fusejit::Engine engine;
  return has_gpu() ? run_on_gpu(engine) : compile_only(engine);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
