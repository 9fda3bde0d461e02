// A whole Mamba block from six ops, with no copy between them, replayed as a CUDA graph.
//
//   mamba_block [BATCH LENGTH WIDTH]
//
// It checks the result against the CPU, and prints the median time of a replay.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>

#include <fusejit/fusejit.hpp>

#include "../device_vector.hpp"
#include "block.hpp"

namespace {

using fusejit::Tensor;
using Buffer = DeviceVector<float>;

Tensor tensor(const Buffer& buffer, const fusejit::Dims& shape) {
  return {buffer.data(), fusejit::DType::fp32, shape};
}

/// Some columns of [batch, length, columns], seen as the [batch, channels, length] that the
/// convolution and the scan take.
Tensor channels(const Tensor& tokens, std::int64_t first, std::int64_t count) {
  const std::int64_t length = tokens.shape[1], columns = tokens.shape[2];
  return {static_cast<float*>(tokens.data) + first,
          tokens.dtype,
          {tokens.shape[0], count, length},
          {length * columns, 1, columns}};
}

class Block {
 public:
  Block(const Sizes& sizes, const Weights<Floats>& w)
      : sizes_(sizes),
        weights_{Buffer(w.norm),      Buffer(w.in_proj), Buffer(w.conv),
                 Buffer(w.conv_bias), Buffer(w.x_proj),  Buffer(w.delta_bias),
                 Buffer(w.a_log),     Buffer(w.skip),    Buffer(w.out_proj)},
        normed_(per_token(sizes.width)),
        xz_(per_token(2 * sizes.inner())),
        u_(per_token(sizes.inner())),
        projected_(per_token(sizes.projected())),
        // The products have no activation, so each needs as much as the first.
        room_(std::vector<char>(fusejit::linear_workspace(
            tokens(xz_, 2 * sizes.inner()),
            {tokens(normed_, sizes.width),
             tensor(weights_.in_proj, {2 * sizes.inner(), sizes.width})}))) {}

  Tensor tokens(const Buffer& buffer, std::int64_t columns) const {
    return tensor(buffer, {sizes_.batch, sizes_.length, columns});
  }

  void run(const fusejit::Engine& engine, cudaStream_t stream, const Tensor& out,
           const Tensor& x) const {
    const std::int64_t width = sizes_.width, inner = sizes_.inner(), state = Sizes::state;
    const Tensor normed = tokens(normed_, width), xz = tokens(xz_, 2 * inner);
    const Tensor u = tokens(u_, inner), projected = tokens(projected_, sizes_.projected());
    const fusejit::Workspace room{room_.data(), room_.size()};
    const Weights<Buffer>& w = weights_;

    rms_norm(engine, stream, normed, x, tensor(w.norm, {width}), {.eps = Sizes::eps});
    linear(engine, stream, xz, {normed, tensor(w.in_proj, {2 * inner, width})}, room);
    causal_conv1d(engine, stream, {channels(u, 0, inner)},
                  {.x = channels(xz, 0, inner),
                   .weight = tensor(w.conv, {inner, Sizes::taps}),
                   .bias = tensor(w.conv_bias, {inner})},
                  {fusejit::Activation::silu});
    linear(engine, stream, projected, {u, tensor(w.x_proj, {sizes_.projected(), inner})}, room);
    selective_scan(engine, stream, {channels(u, 0, inner)},
                   {.u = channels(u, 0, inner),
                    .delta = channels(projected, 0, inner),
                    .A = tensor(w.a_log, {inner, state}),
                    .B = channels(projected, inner, state),
                    .C = channels(projected, inner + state, state),
                    .D = tensor(w.skip, {inner}),
                    .z = channels(xz, inner, inner),
                    .delta_bias = tensor(w.delta_bias, {inner})},
                   {.delta_softplus = true, .a_is_log = true});
    linear(engine, stream, out,
           {.x = u, .weight = tensor(w.out_proj, {width, inner}), .residual = x}, room);
  }

 private:
  Floats per_token(std::int64_t columns) const {
    return Floats(static_cast<std::size_t>(sizes_.tokens() * columns));
  }

  Sizes sizes_;
  Weights<Buffer> weights_;
  Buffer normed_, xz_, u_, projected_;
  DeviceVector<char> room_;
};

/// They keep the variance of a vector with `columns` elements.
Floats random_values(std::int64_t rows, std::int64_t columns = 1) {
  static std::minstd_rand random;
  const float limit = std::sqrt(3.0f / static_cast<float>(columns));
  Floats values(static_cast<std::size_t>(rows * columns));
  for (float& value : values) value = std::uniform_real_distribution(-limit, limit)(random);
  return values;
}

Weights<Floats> random_weights(const Sizes& sizes) {
  const std::int64_t width = sizes.width, inner = sizes.inner();
  return {random_values(width),
          random_values(2 * inner, width),
          random_values(inner, Sizes::taps),
          random_values(inner),
          random_values(sizes.projected(), inner),
          random_values(inner),
          random_values(inner * Sizes::state),
          random_values(inner),
          random_values(width, inner)};
}

/// The largest error, relative to the largest value, over the last and the first sequence. A wide
/// block would keep the CPU for minutes, so it is checked only as far as 4e9 products go.
double error_of(const Floats& out, const Sizes& sizes, const Weights<Floats>& weights,
                const Floats& x) {
  const std::int64_t affordable = 400'000'000 / (sizes.width * sizes.width);
  double error = 0, largest = 0;
  for (const std::int64_t sequence : {sizes.batch - 1, std::int64_t{0}}) {
    auto at = static_cast<std::size_t>(sequence * sizes.length * sizes.width);
    for (const double exact :
         reference(sizes, weights, &x[at], std::clamp<std::int64_t>(affordable, 1, sizes.length))) {
      const double difference = std::abs(out[at++] - exact);
      error = std::isnan(difference) ? INFINITY : std::max(error, difference);
      largest = std::max(largest, std::abs(exact));
    }
  }
  return error / largest;
}

double median_microseconds(cudaGraphExec_t graph, cudaStream_t stream) {
  constexpr int replays = 20;
  std::vector<double> samples;
  while (samples.size() < 9) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < replays; ++i) check(cudaGraphLaunch(graph, stream));
    check(cudaStreamSynchronize(stream));
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    samples.push_back(time.count() / replays);
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

Sizes sizes_from(int argc, char** argv) {
  if (argc == 1) return {8, 1024, 256};
  const auto size = [&](int i) { return argc == 4 ? std::strtoll(argv[i], nullptr, 10) : 0; };
  if (std::min({size(1), size(2), size(3)}) < 1)
    throw std::invalid_argument("usage: mamba_block [BATCH LENGTH WIDTH]");
  return {size(1), size(2), size(3)};
}

}  // namespace

int main(int argc, char** argv) try {
  const Sizes sizes = sizes_from(argc, argv);
  if (!has_gpu()) {
    std::puts("skipped: there is no GPU");
    return 77;
  }
  const Weights<Floats> weights = random_weights(sizes);
  const Floats x = random_values(sizes.tokens() * sizes.width);
  const Block block(sizes, weights);
  const Buffer device_x(x), device_out(Floats(x.size(), NAN));

  // The first calls compile and load their kernels, which a capture allows.
  const fusejit::Engine engine;
  cudaStream_t stream = nullptr;
  cudaGraph_t captured = nullptr;
  cudaGraphExec_t graph = nullptr;
  check(cudaStreamCreate(&stream));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  block.run(engine, stream, block.tokens(device_out, sizes.width),
            block.tokens(device_x, sizes.width));
  check(cudaStreamEndCapture(stream, &captured));
  check(cudaGraphInstantiate(&graph, captured, 0));

  const double time = median_microseconds(graph, stream);
  const double error = error_of(device_out.to_host(), sizes, weights, x);
  const bool correct = error < 1e-5;
  std::printf("%ld x %ld x %ld: %.1f us a replay; relative error %.1e, %s\n", sizes.batch,
              sizes.length, sizes.width, time, error, correct ? "correct" : "WRONG");
  return correct ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
