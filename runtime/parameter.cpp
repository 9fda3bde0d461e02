#include "runtime/parameter.hpp"

#include <algorithm>
#include <array>

#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {
namespace {

/// Splits "float*, pair<int, int>" at the commas that are not inside brackets.
std::vector<std::string> parameter_types(std::string_view signature) {
  std::vector<std::string> types(signature.empty() ? 0 : 1);
  int depth = 0;
  for (const char c : signature) {
    depth += static_cast<int>(c == '<' || c == '(') - static_cast<int>(c == '>' || c == ')');
    if (c == ',' && depth == 0) {
      types.emplace_back();
    } else if (c != ' ' || !types.back().empty()) {
      types.back() += c;
    }
  }
  return types;
}

Argument::Kind kind_of(std::string_view type) {
  if (type.ends_with('*')) return Argument::Kind::pointer;
  if (type == "float" || type == "double") return Argument::Kind::floating;
  const auto is_integer_word = [](const std::string& word) {
    return contains(" bool char short int long signed unsigned ", ' ' + word + ' ');
  };
  const bool integer = !type.empty() && std::ranges::all_of(split(type, " "), is_integer_word);
  return integer ? Argument::Kind::integer : Argument::Kind::other;
}

std::optional<DType> dtype_spelled(std::string type) {
  if (type == "fusejit::fp16") return DType::fp16;
  if (type == "fusejit::bf16") return DType::bf16;
  if (type == "unsigned int") type = "unsigned";
  if (type == "long" || type == "unsigned long") type += " long";
  for (int i = 0; i <= static_cast<int>(DType::boolean); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (type == cuda_type(dtype).name && dtype != DType::int8 && dtype != DType::uint8)
      return dtype;
  }
  return std::nullopt;
}

/// 1 unless it is one of CUDA's vector types.
std::size_t vector_alignment(std::string_view type) {
  if (!type.ends_with('2') && !type.ends_with('4')) return 1;
  constexpr std::array<std::pair<std::string_view, std::size_t>, 8> elements{{{"char", 1},
                                                                              {"short", 2},
                                                                              {"__half", 2},
                                                                              {"__nv_bfloat16", 2},
                                                                              {"int", 4},
                                                                              {"float", 4},
                                                                              {"longlong", 8},
                                                                              {"double", 8}}};
  std::string_view element = type.substr(0, type.size() - 1);
  if (element.starts_with('u')) element.remove_prefix(1);
  for (const auto& [name, size] : elements) {
    if (element == name) return std::min<std::size_t>(size * (type.ends_with('2') ? 2 : 4), 16);
  }
  return 1;
}

KernelParameter parameter_of(std::size_t size, const std::string& type) {
  KernelParameter parameter{size, kind_of(type), type};
  std::string_view pointee = type;
  const auto strip = [&](std::string_view suffix) {
    const bool present = pointee.ends_with(suffix);
    if (present) pointee.remove_suffix(suffix.size());
    return present;
  };
  if (!strip("*")) return parameter;
  strip(" volatile");
  parameter.is_const = strip(" const");
  parameter.dtype = dtype_spelled(std::string(pointee));
  parameter.alignment = vector_alignment(pointee);
  return parameter;
}

}  // namespace

std::vector<KernelParameter> parameters_of(const Binary& kernel) {
  const std::vector<std::uint32_t>& sizes = kernel.parameter_sizes;
  std::vector<std::string> types = parameter_types(kernel.signature);
  if (types.size() != sizes.size()) types.assign(sizes.size(), "a parameter");
  std::vector<KernelParameter> all;
  for (std::size_t i = 0; i < sizes.size(); ++i) all.push_back(parameter_of(sizes[i], types[i]));
  return all;
}

}  // namespace fusejit
