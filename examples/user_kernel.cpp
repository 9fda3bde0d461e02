// Specializes a kernel template of your own, and launches it with checked arguments.
#include <cstdio>
#include <numeric>

#include <fusejit/fusejit.hpp>

#include "device_vector.hpp"

namespace {

constexpr const char* source = R"(
template <class T, int N>
__global__ void scale(T* out, const T* x, float factor) {
  const size_t row = size_t{blockIdx.x} * N;
  for (int i = threadIdx.x; i < N; i += blockDim.x) out[row + i] = T(float(x[row + i]) * factor);
}
)";

constexpr std::size_t rows = 8;
constexpr std::size_t width = 4096;

}  // namespace

int main() try {
  const fusejit::Engine engine;
  const fusejit::Kernel scale =
      engine.kernel(source, "scale<T, N>", {{"T", fusejit::DType::fp32}, {"N", width}});

  if (!has_gpu()) {
    const fusejit::KernelInfo info = scale.compile("sm_90");
    std::printf("%s uses %d registers on sm_90; there is no GPU, so nothing was launched\n",
                info.symbol.c_str(), info.resources.registers);
    return 0;
  }

  std::vector<float> values(rows * width);
  std::iota(values.begin(), values.end(), 0.0f);
  const DeviceVector x(values), out(std::vector<float>(values.size()));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));

  scale.launch({.grid = rows, .block = 256, .stream = stream}, out.data(), x.data(), 2.0f);

  for (float& value : values) value *= 2;
  const bool correct = out.to_host() == values;
  check(cudaStreamDestroy(stream));
  std::printf("scale: result %s\n", correct ? "correct" : "WRONG");
  return correct ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
