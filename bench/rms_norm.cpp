// Times rms_norm and its backward in bf16 with a weight, beside a device copy of x.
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

/// Checks the first and last rows of the output or, given dy, of the gradient of x.
void verify(const Values& result, const Values& x, const Values& weight,
            const Values* dy = nullptr) {
  const std::size_t width = weight.size();
  for (const std::size_t first : {std::size_t{0}, x.size() - width}) {
    const auto g = [&](std::size_t i) {
      return from_bf16(weight[i]) * (dy != nullptr ? from_bf16((*dy)[first + i]) : 1.0);
    };
    double mean_square = 0, mean_gx = 0;
    for (std::size_t i = 0; i < width; ++i) {
      mean_square += std::pow(from_bf16(x[first + i]), 2) / static_cast<double>(width);
      mean_gx += g(i) * from_bf16(x[first + i]) / static_cast<double>(width);
    }
    const double r = 1 / std::sqrt(mean_square + eps);
    for (std::size_t i = 0; i < width; ++i) {
      const double n = from_bf16(x[first + i]) * r;
      const double expected = dy != nullptr ? r * (g(i) - n * r * mean_gx) : n * g(i);
      if (!(std::abs(from_bf16(result[first + i]) - expected) <= std::abs(expected) / 255 + 1e-6)) {
        throw std::runtime_error("a result is wrong");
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

  const Values dy = random_bf16(rows * width, 3);
  std::deque<DeviceVector<std::uint16_t>> gradients;
  while (gradients.size() < sets) gradients.emplace_back(dy);
  const auto view = [&](const auto& buffers, std::size_t i) {
    return fusejit::Tensor{buffers[i % sets].data(), DType::bf16, {rows, width}};
  };
  const std::size_t scratch_bytes = fusejit::rms_norm_backward_workspace(view(inputs, 0));
  const DeviceVector scratch{std::vector<char>(scratch_bytes)};
  const DeviceVector dweight(weight);
  const double backward = time_in_graph(stream, calls, [&](std::size_t i) {
    fusejit::rms_norm_backward(engine, stream, view(outputs, i),
                               fusejit::Tensor{dweight.data(), DType::bf16, {width}},
                               view(gradients, i), view(inputs, i),
                               fusejit::ConstTensor{device_weight.data(), DType::bf16, {width}},
                               {scratch.data(), scratch_bytes}, {.eps = eps});
  });
  verify(outputs[0].to_host(), x, weight, &dy);
  const std::string name = std::to_string(rows) + 'x' + std::to_string(width);
  std::printf("%-14s %10.2f %10.2f %11.2f\n", name.c_str(), ours, copy, backward);
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> cases(argv + 1, argv + argc);
  if (cases.empty())
    cases = {"1x4096", "32x4096", "16384x4096", "8192x5120", "8192x8192", "524288x128"};
  const fusejit::Engine engine;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  std::printf("%-14s %10s %10s %11s\n", "case", "forward us", "copy us", "backward us");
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
