#include "support/value.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "support/error.hpp"
#include "support/overloaded.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

struct TypeFacts {
  std::string_view name;
  std::size_t size;
  CudaType cuda;
  std::array<std::string_view, 3> aliases;
};

/// In the order of DType.
constexpr std::array<TypeFacts, 15> types{{
    {"fp32", 4, {"float", ""}, {"float32", "f32", "float"}},
    {"fp16", 2, {"__half", "cuda_fp16.h"}, {"float16", "f16", "half"}},
    {"bf16", 2, {"__nv_bfloat16", "cuda_bf16.h"}, {"bfloat16"}},
    {"fp64", 8, {"double", ""}, {"float64", "f64", "double"}},
    {"fp8_e4m3", 1, {"__nv_fp8_e4m3", "cuda_fp8.h"}, {"float8_e4m3fn", "e4m3"}},
    {"fp8_e5m2", 1, {"__nv_fp8_e5m2", "cuda_fp8.h"}, {"float8_e5m2", "e5m2"}},
    {"int8", 1, {"signed char", ""}, {"i8"}},
    {"int16", 2, {"short", ""}, {"i16"}},
    {"int32", 4, {"int", ""}, {"i32", "int"}},
    {"int64", 8, {"long long", ""}, {"i64", "long"}},
    {"uint8", 1, {"unsigned char", ""}, {"u8"}},
    {"uint16", 2, {"unsigned short", ""}, {"u16"}},
    {"uint32", 4, {"unsigned", ""}, {"u32"}},
    {"uint64", 8, {"unsigned long long", ""}, {"u64"}},
    {"bool", 1, {"bool", ""}, {"boolean"}},
}};

const TypeFacts& facts(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= types.size()) reject("{} is not a DType", index);
  return types[index];
}

/// In quotes, with every byte that could end the literal or the line as an octal escape.
std::string string_literal(std::string_view text) {
  std::string out = "\"";
  for (const char c : text) {
    const bool plain = c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '?';
    out += plain ? std::string(1, c) : formatted("\\{:03o}", static_cast<unsigned char>(c));
  }
  return out + '"';
}

/// By bit pattern, which is exact for every value, infinities and NaNs included.
template <class Bits, class Float>
std::string float_literal(Float value, std::string_view type, std::string_view suffix) {
  // A NaN's payload has no text form, so it could not be recorded.
  if (std::isnan(value)) value = std::copysign(std::numeric_limits<Float>::quiet_NaN(), value);
  return formatted("__builtin_bit_cast({}, {:#x}{}) /* {} */", type, std::bit_cast<Bits>(value),
                   suffix, value);
}

}  // namespace

std::size_t size_of(DType dtype) { return facts(dtype).size; }

std::string_view name_of(DType dtype) { return facts(dtype).name; }

CudaType cuda_type(DType dtype) { return facts(dtype).cuda; }

DType parse_dtype(std::string_view text) {
  std::string word = lower(trim(text));
  if (word.starts_with("torch.")) word.erase(0, 6);
  std::vector<std::string> names;
  for (const TypeFacts& type : types) {
    if (word == type.name || (!word.empty() && std::ranges::count(type.aliases, word) > 0)) {
      return static_cast<DType>(names.size());
    }
    names.emplace_back(type.name);
  }
  reject_unknown("dtype", text, names);
}

std::string to_text(const Value& value) {
  return std::visit(Overloaded{[](DType dtype) { return std::string(name_of(dtype)); },
                               [](const std::string& text) { return string_literal(text); },
                               [](auto number) { return formatted("{}", number); }},
                    variant_of(value));
}

std::string to_text(const Params& params) {
  std::vector<std::string> words;
  for (const Param& param : params) words.push_back(param.name + '=' + to_text(param.value));
  return join(words, " ");
}

std::string to_literal(const Value& value) {
  const auto integer = [](std::int64_t number) {
    // The most negative value of a type is no literal: its magnitude does not fit.
    const char* suffix = std::in_range<int>(number) ? "" : "LL";
    return number < 0 ? formatted("({}{} - 1)", number + 1, suffix)
                      : formatted("{}{}", number, suffix);
  };
  return std::visit(
      Overloaded{integer, [](float x) { return float_literal<std::uint32_t>(x, "float", "U"); },
                 [](double x) { return float_literal<std::uint64_t>(x, "double", "ULL"); },
                 [&](const auto&) { return to_text(value); }},
      variant_of(value));
}

}  // namespace fusejit
