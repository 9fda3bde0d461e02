// Times rms_norm in bf16 with a weight, beside a device copy of the same bytes.
//
//     rms_norm [ROWSxWIDTH]...
#include <cmath>
#include <cstdio>
#include <deque>
#include <string>

#include <fusejit/fusejit.hpp>

#include "measure.hpp"

namespace {

using Values = std::vector<std::uint16_t>;
constexpr float eps = 1e-5f;

void verify(const Values& out, const Values& x, const Values& weight) {
  const std::size_t width = weight.size();
  for (const std::size_t first : {std::size_t{0}, x.size() - width}) {
    double squares = 0;
    for (std::size_t i = 0; i < width; ++i) squares += std::pow(from_bf16(x[first + i]), 2);
    const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + eps);
    for (std::size_t i = 0; i < width; ++i) {
      const double expected = from_bf16(x[first + i]) * scale * from_bf16(weight[i]);
      if (!(std::abs(from_bf16(out[first + i]) - expected) <= std::abs(expected) / 255)) {
        throw std::runtime_error("rms_norm gave a wrong result");
      }
    }
  }
}

void measure(const fusejit::Engine& engine, cudaStream_t stream, std::size_t rows,
             std::size_t width) {
  // Decoding reuses its buffers. Larger cases rotate over several, so as not to time the L2.
  const bool decode = rows <= 64;
  const std::size_t bytes = rows * width * 2;
  const std::size_t sets = decode ? 1 : std::clamp<std::size_t>((200 << 20) / bytes, 3, 20);
  const int calls = decode ? 50 : 20;
  const Values x = random_bf16(rows * width, 1);
  const Values weight = random_bf16(width, 2);
  const DeviceVector device_weight(weight);
  std::deque<DeviceVector<std::uint16_t>> inputs, outputs;
  for (std::size_t set = 0; set < sets; ++set) {
    inputs.emplace_back(x);
    outputs.emplace_back(x);
  }

  using fusejit::DType;
  const double ours = time_in_graph(stream, calls, [&](std::size_t i) {
    fusejit::rms_norm(engine, stream, {outputs[i % sets].data(), DType::bf16, {rows, width}},
                      {inputs[i % sets].data(), DType::bf16, {rows, width}},
                      fusejit::ConstTensor{device_weight.data(), DType::bf16, {width}},
                      {.eps = eps});
  });
  verify(outputs[0].to_host(), x, weight);
  const double copy = time_in_graph(stream, calls, [&](std::size_t i) {
    check(cudaMemcpyAsync(outputs[i % sets].data(), inputs[i % sets].data(), bytes,
                          cudaMemcpyDeviceToDevice, stream));
  });
  const std::string name = "rms_norm/" + std::to_string(rows) + 'x' + std::to_string(width);
  std::printf("%-24s %10.2f %10.2f %8.2f\n", name.c_str(), ours, copy,
              2e-6 * static_cast<double>(bytes) / ours);
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> cases(argv + 1, argv + argc);
  if (cases.empty())
    cases = {"1x4096", "32x4096", "16384x4096", "8192x5120", "8192x8192", "524288x128"};
  const fusejit::Engine engine;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  std::printf("%-24s %10s %10s %8s\n", "case", "fusejit us", "copy us", "TB/s");
  for (const std::string& shape : cases) {
    std::size_t rows = 0, width = 0;
    if (std::sscanf(shape.c_str(), "%zux%zu", &rows, &width) != 2 || rows * width == 0) {
      throw std::runtime_error("write a case as ROWSxWIDTH, such as 32x4096");
    }
    measure(engine, stream, rows, width);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
