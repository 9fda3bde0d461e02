/// What the command, manifests and tests know about a built-in op.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jit/program.hpp"

namespace fusejit {

class DeviceScope;
struct Config;

/// One of the things that a model fixes, and so a kernel bakes in.
struct OpParam {
  enum class Type { integer, real, boolean, dtype, choice };

  std::string_view name;
  Type type;
  std::string_view fallback;  ///< A value, or an earlier parameter's name. Empty if required.
  std::string_view help;
  std::span<const std::string_view> choices = {};

  /// Reads a value as people write it.
  Value parse(std::string_view text) const;
};

struct Op {
  std::string_view name;
  std::string_view summary;
  std::span<const OpParam> params;

  /// Every kernel that a call with these parameters can need, whatever its batch, length, strides
  /// and alignment. Throws if the op does not take the values. All of its results carry the same
  /// Program::params, and their number does not depend on the architecture.
  std::vector<Program> (*variants)(const Params& params, Arch arch);

  /// Parameters that between them reach every branch of the template, as `warm --op` takes them.
  /// The tests compile these for every architecture.
  std::span<const std::string_view> samples;

  /// What preloading does besides loading the kernels, if anything.
  void (*prepare)(const DeviceScope& scope, const Config& config) = nullptr;

  const OpParam& param(std::string_view name) const;

  /// All of the op's parameters in order, from the given ones and the fallbacks.
  Params complete(const std::map<std::string, Value>& given) const;
};

std::span<const Op* const> all_ops();

/// Throws for an unknown name, with the likely intended one.
const Op& find_op(std::string_view name);

/// The value of a parameter in the result of Op::complete().
template <class T>
T get(const Params& params, std::string_view name) {
  return std::get<T>(variant_of(std::ranges::find(params, name, &Param::name)->value));
}

/// Likewise, throwing unless it is at least 1, or unless it is fp32, fp16 or bf16.
std::int64_t get_size(const char* op, const Params& params, const char* name);
DType get_storage_type(const char* op, const Params& params, const char* name);

/// Throws if `given` is not among `choices`, with the likely intended one.
std::size_t index_of_choice(std::string_view what, std::string_view given,
                            std::span<const std::string_view> choices);

/// An op's kernels for aligned rows and for any others.
template <class Spec>
std::vector<Program> both_alignments(Spec spec, Program (*plan)(const Spec&, Arch), Arch arch) {
  std::vector<Program> programs;
  for (const bool aligned : {true, false}) {
    spec.aligned = aligned;
    programs.push_back(plan(spec, arch));
  }
  return programs;
}

}  // namespace fusejit
