#pragma once

#include <array>
#include <string_view>

#include "fusejit/ops.hpp"
#include "ops/core/op.hpp"

namespace fusejit {

/// In the order of Activation. Each is also a struct in templates/core/activations.cuh.
inline constexpr std::array<std::string_view, 6> activation_names{"none",      "silu", "gelu",
                                                                  "gelu_tanh", "relu", "softplus"};

/// Throws for an unknown name, with the likely intended one.
inline Activation parse_activation(std::string_view name) {
  return static_cast<Activation>(index_of_choice("activation", name, activation_names));
}

}  // namespace fusejit
