/// A Mamba block with a full-rank delta projection, in fp32.
#pragma once

#include <cstdint>
#include <vector>

using Floats = std::vector<float>;

struct Sizes {
  static constexpr std::int64_t state = 16, taps = 4;
  static constexpr float eps = 1e-5f;

  std::int64_t inner() const { return 2 * width; }
  std::int64_t tokens() const { return batch * length; }

  /// The delta, B and C projections, stacked, are one matrix of this many rows.
  std::int64_t projected() const { return inner() + 2 * state; }

  std::int64_t batch, length, width;
};

/// Matrices are [outputs, inputs].
template <class Array>
struct Weights {
  Array norm, in_proj, conv, conv_bias, x_proj, delta_bias, a_log, skip, out_proj;
};

/// The block's output for the first `steps` tokens of one sequence, in fp64 on the CPU.
std::vector<double> reference(const Sizes& sizes, const Weights<Floats>& weights,
                              const float* sequence, std::int64_t steps);
