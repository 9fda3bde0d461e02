/// The parameters that the three convolution ops share.
#pragma once

#include "fusejit/conv.hpp"
#include "ops/core/launcher.hpp"
#include "ops/core/view.hpp"
#include "templates/conv/conv_args.h"

namespace fusejit {

inline std::vector<Variable> filter_params(Variable last) {
  return {{"width", "", "the filter's taps: 2 to 8", 2, 8},
          {"dtype", "", "the type of x and the states: fp32, fp16 or bf16"},
          {"weight_dtype", "dtype", "the type of the weight and the bias"},
          {.name = "activation",
           .fallback = "none",
           .activations = set_of(Activation::none, Activation::silu)},
          std::move(last)};
}

}  // namespace fusejit
