/// Compile-time values as people read them and as the compiler reads them.
#pragma once

#include <string>
#include <string_view>

#include "fusejit/activation.hpp"
#include "fusejit/source.hpp"

namespace fusejit {

#define FUSEJIT_NAME(name, value, slope) #name,
inline constexpr std::string_view activation_names[]{FUSEJIT_ACTIVATIONS(FUSEJIT_NAME)};
#undef FUSEJIT_NAME

/// Reads "bf16", "bfloat16" or "torch.bfloat16", and likewise for the other types.
DType parse_dtype(std::string_view text);

/// The C++ spelling of a type in users' kernels, and the toolkit header it needs, if any.
struct CudaType {
  std::string_view name;
  std::string_view header;
};
CudaType cuda_type(DType dtype);

/// The shortest text that reads back as the same value: 4096, 1e-05, bf16, true, "text".
std::string to_text(const Value& value);

/// "name=value name=value".
std::string to_text(const Params& params);

/// A C++ constant expression of exactly this value and type. Not for a DType.
std::string to_literal(const Value& value);

}  // namespace fusejit
