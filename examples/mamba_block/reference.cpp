#include <cmath>
#include <deque>
#include <numeric>

#include "block.hpp"

namespace {

using Doubles = std::vector<double>;

Doubles project(const Floats& matrix, const Doubles& x) {
  Doubles y(matrix.size() / x.size());
  for (std::size_t i = 0; i < y.size(); ++i)
    y[i] = std::transform_reduce(x.begin(), x.end(), &matrix[i * x.size()], 0.0);
  return y;
}

double silu(double x) { return x / (1 + std::exp(-x)); }

}  // namespace

Doubles reference(const Sizes& sizes, const Weights<Floats>& weights, const float* sequence,
                  std::int64_t steps) {
  const auto width = static_cast<std::size_t>(sizes.width), inner = 2 * width;
  constexpr std::size_t state = Sizes::state, taps = Sizes::taps;
  std::deque<Doubles> window(taps, Doubles(inner));
  Doubles h(inner * state), out;

  for (const float* token = sequence; steps-- > 0; token += width) {
    Doubles x(token, token + width);
    const double squares = std::transform_reduce(x.begin(), x.end(), x.begin(), 0.0);
    for (std::size_t i = 0; i < width; ++i)
      x[i] *= weights.norm[i] / std::sqrt(squares / static_cast<double>(width) + Sizes::eps);

    const Doubles xz = project(weights.in_proj, x);
    window.pop_front();
    window.push_back(xz);
    Doubles u(weights.conv_bias.begin(), weights.conv_bias.end());
    for (std::size_t c = 0; c < inner; ++c) {
      for (std::size_t k = 0; k < taps; ++k) u[c] += weights.conv[c * taps + k] * window[k][c];
      u[c] = silu(u[c]);
    }

    const Doubles projected = project(weights.x_proj, u);
    const double *b = &projected[inner], *read_out = b + state;
    Doubles y(inner);
    for (std::size_t c = 0; c < inner; ++c) {
      const double dt = std::log1p(std::exp(projected[c] + weights.delta_bias[c]));
      for (std::size_t n = 0, at = c * state; n < state; ++n, ++at) {
        h[at] = std::exp(-dt * std::exp(double{weights.a_log[at]})) * h[at] + dt * b[n] * u[c];
        y[c] += read_out[n] * h[at];
      }
      y[c] = (y[c] + weights.skip[c] * u[c]) * silu(xz[inner + c]);
    }

    const Doubles change = project(weights.out_proj, y);
    for (std::size_t i = 0; i < width; ++i) out.push_back(token[i] + change[i]);
  }
  return out;
}
