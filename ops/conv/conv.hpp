/// What the three convolution ops share: the filter's parameters and checks.
#pragma once

#include "fusejit/conv.hpp"
#include "ops/core/activation.hpp"
#include "ops/core/launch.hpp"
#include "ops/core/view.hpp"
#include "templates/conv/conv_args.h"

namespace fusejit {

struct FilterSpec {
  FilterSpec(const char* op, std::int64_t width, DType dtype, DType weight_dtype,
             Activation activation)
      : width(static_cast<std::uint8_t>(width)),
        dtype(dtype),
        weight_dtype(weight_dtype),
        activation(activation) {
    if (width < 2 || width > 8) reject("{}: the width is {}; it must be 2 to 8", op, width);
    if (activation != Activation::none && activation != Activation::silu)
      reject("{}: the activation must be none or silu", op);
  }

  static FilterSpec from(const char* op, const Params& params) {
    return {op, get_size(op, params, "width"), get_storage_type(op, params, "dtype"),
            get_storage_type(op, params, "weight_dtype"),
            parse_activation(get<std::string>(params, "activation"))};
  }

  /// Checks the weight and the bias of a call.
  static FilterSpec of(const char* op, const Operand& x, const Operand& weight, const Operand& bias,
                       const CausalConv1dOptions& options) {
    expect_rank(op, "weight", weight.shape(), 2, 2, "[channels, width]");
    weight.expect_shape({x.shape()[1], weight.shape()[1]});
    bias.expect_like(weight.dtype(), {x.shape()[1]});
    return {op, weight.shape()[1], x.dtype(), weight.dtype(), options.activation};
  }

  Params params(Param last) const {
    const std::string name(activation_names.at(static_cast<std::size_t>(activation)));
    return {{"width", int{width}},
            {"dtype", dtype},
            {"weight_dtype", weight_dtype},
            {"activation", name},
            std::move(last)};
  }

  std::uint8_t width;
  DType dtype, weight_dtype;
  Activation activation;
};

constexpr std::array<OpParam, 5> filter_parameters(OpParam last) {
  return {{
      {"width", OpParam::Type::integer, "", "the filter's taps: 2 to 8"},
      {"dtype", OpParam::Type::dtype, "", "the type of x and the states: fp32, fp16 or bf16"},
      {"weight_dtype", OpParam::Type::dtype, "dtype", "the type of the weight and the bias"},
      {"activation", OpParam::Type::choice, "none", "none or silu",
       std::span(activation_names).first(2)},
      last,
  }};
}

}  // namespace fusejit
