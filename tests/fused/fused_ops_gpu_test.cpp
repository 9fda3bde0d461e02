// The built-in ops that are generated, from C++, against fp64.
#include <cmath>
#include <numeric>

#include "tests/gpu/harness.hpp"

namespace fusejit::test::fused {
namespace {

using Values = std::vector<double>;

constexpr int rows = 5, width = 96;

struct Input : Array {
  Input(const Dims& shape, unsigned seed) : Array(DType::fp32, shape) {
    fill(random_values(size(), seed));
  }
};

struct Output : Array {
  explicit Output(const Dims& shape, DType dtype = DType::fp32) : Array(dtype, shape) {}
};

void check_close(const Array& array, const Values& exact, double allowed = 2e-5) {
  const Values got = array.values();
  REQUIRE_EQ(got.size(), exact.size());
  double worst = 0;
  for (std::size_t i = 0; i < got.size(); ++i)
    worst = std::isnan(got[i])
                ? INFINITY
                : std::max(worst, std::abs(got[i] - exact[i]) / (1 + std::abs(exact[i])));
  CHECK_LT(worst, allowed);
  CHECK(array.guards_intact());
}

/// Of the sum of weights * function(x), by central differences.
Values slopes(const std::function<Values(const Values&)>& function, Values x,
              const Values& weights) {
  Values found;
  for (double& each : x) {
    const auto moved = [&](double by) {
      each += by;
      const Values y = function(x);
      return std::inner_product(y.begin(), y.end(), weights.begin(), 0.0);
    };
    const double above = moved(1e-5), below = moved(-2e-5);
    each += 1e-5;
    found.push_back((above - below) / 2e-5);
  }
  return found;
}

double over_row(const Values& x, std::size_t i, const std::function<double(double)>& term) {
  const auto first = x.begin() + static_cast<std::ptrdiff_t>(i / width * width);
  return std::transform_reduce(first, first + width, 0.0, std::plus(), term);
}

double exponential(double x) { return std::exp(x); }

}  // namespace

TEST_CASE("layer_norm and its gradients") {
  const Input x({rows, width}, 1), residual({rows, width}, 2), weight({width}, 3),
      dy({rows, width}, 4);
  const Values r = residual.values();
  const auto norm = [&](Values s, const Values& w) {
    std::ranges::transform(s, r, s.begin(), std::plus());
    Values y;
    for (std::size_t i = 0; i < s.size(); ++i) {
      const double mean = over_row(s, i, std::identity()) / width;
      const double variance =
          over_row(s, i, [&](double it) { return std::pow(it - mean, 2); }) / width;
      y.push_back((s[i] - mean) / std::sqrt(variance + 1e-5) * w[i % width]);
    }
    return y;
  };
  const Output out({rows, width}), sum({rows, width}), dx({rows, width}), dweight(Dims{width});
  const LayerNormInputs inputs{
      .x = x.tensor(), .weight = weight.tensor(), .residual = residual.tensor()};
  const LayerNormGradients gradients{dx.tensor(), dweight.tensor()};
  const std::size_t bytes = layer_norm_backward_workspace(gradients, dy.tensor(), inputs);
  const DeviceMemory room(bytes + 16);
  layer_norm(engine(), nullptr, out.tensor(), inputs, sum.tensor());
  layer_norm_backward(engine(), nullptr, gradients, dy.tensor(), inputs, {room.as(), bytes});
  const Values xs = x.values(), ws = weight.values();
  check_close(out, norm(xs, ws));
  check_close(dx, slopes([&](const Values& it) { return norm(it, ws); }, xs, dy.values()));
  check_close(dweight, slopes([&](const Values& it) { return norm(xs, it); }, ws, dy.values()));
}

TEST_CASE("softmax, cross_entropy and their gradients") {
  const Input x({rows, width}, 1), dy({rows, width}, 2), dlosses({rows, 1}, 3);
  const Values targets{0, 95, -100, 7, 7};
  const DeviceMemory labels(rows * sizeof(int));
  const std::vector<int> whole(targets.begin(), targets.end());
  CUDA(cudaMemcpy(labels.as(), whole.data(), rows * sizeof(int), cudaMemcpyHostToDevice));
  const ConstTensor label{labels.as(), DType::int32, {rows, 1}};
  const auto shares = [](const Values& its) {
    Values y;
    for (std::size_t i = 0; i < its.size(); ++i)
      y.push_back(std::exp(its[i]) / over_row(its, i, exponential));
    return y;
  };
  const auto losses_of = [&](Values its) {
    for (double& each : its) each = 4 * std::tanh(each / 4);
    Values y;
    for (std::size_t first = 0; const int target : whole) {
      const double total = std::log(over_row(its, first, exponential));
      const double expected = 0.75 * its[first + std::max(target, 0)] +
                              0.25 * over_row(its, first, std::identity()) / width;
      y.push_back(target < 0 ? 0 : total - expected + 0.125 * total * total);
      first += width;
    }
    return y;
  };
  const CrossEntropyOptions options{.label_smoothing = 0.25f, .soft_cap = 4, .z_loss = 0.125f};
  const Output out({rows, width}), dx({rows, width}), losses({rows, 1}), dlogits({rows, width});
  softmax(engine(), nullptr, out.tensor(), x.tensor());
  softmax_backward(engine(), nullptr, dx.tensor(), dy.tensor(), x.tensor());
  cross_entropy(engine(), nullptr, losses.tensor(), x.tensor(), label, options);
  cross_entropy_backward(engine(), nullptr, dlogits.tensor(), dlosses.tensor(), x.tensor(), label,
                         options);
  check_close(out, shares(x.values()));
  check_close(dx, slopes(shares, x.values(), dy.values()));
  check_close(losses, losses_of(x.values()));
  check_close(dlogits, slopes(losses_of, x.values(), dlosses.values()));
}

TEST_CASE("rope in both layouts, on a part of each row") {
  constexpr std::size_t pairs = 16;
  const Input x({rows, width}, 1), cos({pairs}, 2), sin({pairs}, 3);
  const Values xs = x.values(), c = cos.values(), s = sin.values();
  for (const RopeOptions options : {RopeOptions{}, {.interleaved = true}, {.inverse = true}}) {
    Values exact = xs;
    for (std::size_t i = 0; i < rows * pairs; ++i) {
      const std::size_t pair = i % pairs,
                        p = i / pairs * width + (options.interleaved ? 2 * pair : pair);
      const std::size_t q = p + (options.interleaved ? 1 : pairs);
      const double turn = options.inverse ? -s[pair] : s[pair];
      exact[p] = xs[p] * c[pair] - xs[q] * turn;
      exact[q] = xs[q] * c[pair] + xs[p] * turn;
    }
    const Output out({rows, width});
    rope(engine(), nullptr, out.tensor(), x.tensor(), cos.tensor(), sin.tensor(), options);
    check_close(out, exact);
  }
}

TEST_CASE("quantize_fp8 by row and by group") {
  const Input x({rows, width}, 1);
  const Values xs = x.values();
  for (const int groups : {1, 3}) {
    const Output out({rows, width}, DType::fp8_e4m3), scales({rows, groups});
    quantize_fp8(engine(), nullptr, out.tensor(), scales.tensor(), x.tensor());
    Values largest(rows * groups), codes;
    for (std::size_t i = 0; i < xs.size(); ++i) {
      double& its = largest[i * groups / width];
      its = std::max(its, std::abs(xs[i]) / 448);
    }
    check_close(scales, largest, 1e-8);
    const Values used = scales.values();
    for (std::size_t i = 0; i < xs.size(); ++i)
      codes.push_back(
          round_to(DType::fp8_e4m3, static_cast<float>(xs[i] / used[i * groups / width])));
    check_close(out, codes, 1e-9);
  }
}

}  // namespace fusejit::test::fused
