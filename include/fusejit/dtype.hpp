#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "fusejit/export.hpp"

namespace fusejit {

/// An element type. Built-in ops take fp32, fp16 and bf16; users' kernels take all of them.
enum class DType : std::uint8_t {
  fp32,
  fp16,
  bf16,
  fp64,
  fp8_e4m3,
  fp8_e5m2,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  boolean,
};

/// Bytes per element.
FUSEJIT_API std::size_t size_of(DType dtype);

/// The name used in manifests and messages, such as "bf16".
FUSEJIT_API std::string_view name_of(DType dtype);

}  // namespace fusejit
