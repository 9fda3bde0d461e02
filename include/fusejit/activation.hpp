#pragma once

#include <cstdint>

/// Every activation: its name, and its value and slope at x in PyTorch's functions. CPU tensors run
/// these formulas, and kernels the struct of that name in templates/core/activations.cuh.
#define FUSEJIT_ACTIVATIONS(ROW)                                                         \
  ROW(none, "x", "ones_like(x)")                                                         \
  ROW(silu, "x * sigmoid(x)", "sigmoid(x) * (1 + x * sigmoid(-x))")                      \
  ROW(gelu, "x * (erfc(-x * 0.5**0.5) / 2)",                                             \
      "erfc(-x * 0.5**0.5) / 2 + x * exp(-x * x / 2) / (2 * pi)**0.5")                   \
  ROW(gelu_tanh,                                                                         \
      "x * sigmoid((8 / pi)**0.5 * (c := x.clamp(-100, 100)) * (1 + 0.044715 * c * c))", \
      "sigmoid(u := (8 / pi)**0.5 * (c := x.clamp(-100, 100)) * (1 + 0.044715 * c * c))" \
      " * (1 + c * sigmoid(-u) * (8 / pi)**0.5 * (1 + 0.134145 * c * c))")               \
  ROW(relu, "relu(x)", "where(x <= 0, 0, ones_like(x))")                                 \
  ROW(softplus, "nn.functional.softplus(x, threshold=40)", "sigmoid(x)")

namespace fusejit {

#define FUSEJIT_ENUMERATOR(name, value, slope) name,

/// The function that an op applies to each element. `gelu_tanh` is GELU's tanh approximation.
enum class Activation : std::uint8_t { FUSEJIT_ACTIVATIONS(FUSEJIT_ENUMERATOR) };
#undef FUSEJIT_ENUMERATOR

}  // namespace fusejit
