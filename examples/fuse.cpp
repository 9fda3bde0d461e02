// Writes a gated norm as a function of rows, runs it and its gradient, and checks both.
#include <cmath>
#include <cstdio>

#include <fusejit/fusejit.hpp>

#include "device_vector.hpp"

namespace {

using fusejit::DType;
using fusejit::Expr;

constexpr int rows = 300, width = 1024;
constexpr double eps = 1e-6;

const fusejit::Fused gated_norm = fusejit::fuse(
    [](const Expr& x, const Expr& gate, const Expr& weight, const fusejit::Number& eps) {
      return cast(weight * x * rsqrt(mean(x * x) + eps) * silu(gate), x.dtype());
    });

std::vector<float> wave(int count, double step) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>(std::sin(step * i));
  return values;
}

int run_on_gpu(const fusejit::Engine& engine) {
  const std::vector<float> ones(rows * width, 1);
  const DeviceVector xs(wave(rows * width, 0.1)), gates(wave(rows * width, 0.7)), outs(ones),
      dys(ones);
  const DeviceVector weights(std::vector<float>(width, 2)), dweights(std::vector<float>(width, 0));
  const auto matrix = [](const auto& its) {
    return fusejit::Tensor{its.data(), DType::fp32, {rows, width}};
  };
  const fusejit::Tensor x = matrix(xs), gate = matrix(gates), out = matrix(outs), dy = matrix(dys);
  const fusejit::Tensor weight{weights.data(), DType::fp32, {width}};
  const fusejit::Tensor dweight{dweights.data(), DType::fp32, {width}};

  gated_norm(engine, nullptr, {out}, {x, gate, weight}, {eps});

  // Only the weight's gradient is asked for. It is a sum over rows, and so needs a workspace.
  const std::optional<fusejit::Tensor> gradients[]{std::nullopt, std::nullopt, dweight};
  const std::size_t bytes =
      gated_norm.backward_workspace(gradients, {dy}, {x, gate, weight}, {eps});
  const DeviceVector room{std::vector<char>(bytes)};
  gated_norm.backward(engine, nullptr, gradients, {dy}, {x, gate, weight}, {eps},
                      {room.data(), bytes});

  const auto hx = xs.to_host(), hgate = gates.to_host(), hout = outs.to_host(),
             hdweight = dweights.to_host();
  std::vector<double> sums(width);
  double error = 0;
  for (int first = 0; first < rows * width; first += width) {
    double squares = 0;
    for (int i = first; i < first + width; ++i) squares += std::pow(hx[i], 2);
    for (int i = first; i < first + width; ++i) {
      const double unweighted =
          hx[i] / std::sqrt(squares / width + eps) * hgate[i] / (1 + std::exp(-hgate[i]));
      sums[i - first] += unweighted;
      error += std::abs(hout[i] - 2 * unweighted) / (rows * width);
    }
  }
  for (int i = 0; i < width; ++i) error += std::abs(hdweight[i] - sums[i]) / (rows * width);
  std::printf("mean error %.2g: %s\n", error, error < 1e-6 ? "correct" : "WRONG");
  return error < 1e-6 ? 0 : 1;
}

int compile_only(const fusejit::Engine& engine) {
  const fusejit::ConstTensor x{nullptr, DType::fp32, {rows, width}},
      weight{nullptr, DType::fp32, {width}};
  fusejit::Manifest manifest;
  manifest.add_graph(gated_norm.graph({x, x, weight}, {eps}));
  const fusejit::WarmReport report = warm(engine, manifest, {.archs = {"sm_90"}});
  for (const auto& failure : report.failures) std::fprintf(stderr, "%s\n", failure.message.c_str());
  std::printf("%zu kernels are ready for sm_90; there is no GPU, so nothing was launched\n",
              report.compiled + report.cached);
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
