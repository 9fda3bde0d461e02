/// An op's arguments and the rules for their types and shapes, as data. Its text has a line for
/// each input, then each option, then each output; docs/architecture.md gives the notation.
///
///     x: dtype[..., hidden]
///     weight?: weight_dtype[hidden]
///     eps: float
///     -> out: like x; over x
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/value.hpp"

namespace fusejit {

/// Kernels index each named dimension with an int.
inline constexpr int max_size = 1 << 30;

/// A set of small numbers, such as Activations or places in a list, with a bit for each.
using Set = std::uint32_t;
constexpr Set set_of(auto... members) { return ((Set{1} << static_cast<int>(members)) | ...); }

/// The name of a variable or a tensor, which a call looks up without touching a string.
struct Name {
  consteval Name(const char* text) : text(text), hash(hash_of(text)) {}

  static constexpr std::uint32_t hash_of(std::string_view text) {
    std::uint32_t hash = 2166136261;  // FNV-1a
    for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 16777619;
    return hash;
  }

  const char* text;
  std::uint32_t hash;
};

/// A size, a type, an option, or whether a tensor is there. A parameter is a variable that a model
/// fixes, and so kernels bake in and manifests name.
struct Variable {
  enum class Type : std::uint8_t { integer, real, boolean, dtype, activation, communicator };

  std::string name;
  std::string fallback = {};  ///< A value, or an earlier parameter's name. Empty if required.
  std::string help = {};
  int least = 0, most = max_size;  ///< Of a size.
  Set activations = ~Set{0};
  Type type = Type::boolean;  ///< The signature sets this, and the next.
  int follows = -1;           ///< The parameter that `fallback` names.

  std::vector<std::string> choices() const;  ///< The activations' names.

  /// Reads a value as people write it.
  Value parse(std::string_view text) const;
};

struct Signature {
  static constexpr std::size_t capacity = 32;  ///< Of the tensors, and of the variables.

  /// Where names are in a list. The multiplier is one that gives each name a slot of its own.
  struct Names {
    std::size_t slot(std::uint32_t hash) const { return hash * multiplier >> 25; }

    std::uint32_t multiplier = 1;
    std::array<std::uint32_t, capacity> hashes = {};
    std::array<std::uint8_t, 128> places = {};
  };

  /// Its size is (variable * times + plus) / per, rounded up; or with no variable, `plus`.
  struct Dimension {
    int variable, times = 1, plus = 0, per = 1;
  };

  /// One of the types and shapes that a tensor may have.
  struct Form {
    int type = -1;  ///< A variable. With neither, it is any that ops store.
    std::optional<DType> fixed;
    bool has_rows = false;    ///< It starts with the dimensions that "..." stands for.
    bool broadcasts = false;  ///< Those are its own, and the op relates them to the others'.
    std::vector<Dimension> dimensions;
    Set with = 0, without = 0;  ///< Optional dimensions and tensors.
  };

  struct Tensor {
    std::string name;
    std::vector<Form> forms;
    int model = -1;     ///< In place of forms: the tensor whose type and shape it has.
    int presence = -1;  ///< The variable that says whether it is there, or is wanted.
    Set over = 0;       ///< The inputs that it may be, to work in place.
    bool is_optional = false, is_written = false;
    bool keeps_layout = false;  ///< A new one lies in memory as its model does.
  };

  Signature(std::string source, std::vector<Variable> parameters);

  std::span<const Variable> parameters() const { return {variables.data(), params}; }
  int place_of(std::string_view tensor) const;  ///< Throws if there is none.

  std::string text;
  std::vector<Tensor> tensors;      ///< The inputs come first.
  std::vector<Variable> variables;  ///< The parameters come first.
  std::vector<int> options;         ///< Their variables.
  std::size_t inputs = 0, params;
  Set written = 0;  ///< The tensors that are.
  Names variable_names, tensor_names;
};

}  // namespace fusejit
