#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fusejit/kernel.hpp"
#include "support/binary.hpp"

namespace fusejit {

/// What a kernel's declaration says of one of its parameters.
struct KernelParameter {
  std::size_t size;
  Argument::Kind kind;
  std::string type;  ///< As the demangler spells it: "float const*".

  // The rest describe what a pointer points to.
  bool is_const = false;
  std::optional<DType> dtype = {};  ///< None for bytes, vectors and structs, which may be anything.
  std::size_t alignment = 1;        ///< Of a vector such as float4, whose loads fault without it.
};

std::vector<KernelParameter> parameters_of(const Binary& kernel);

}  // namespace fusejit
