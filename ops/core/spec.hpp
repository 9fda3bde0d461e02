#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "ops/core/op.hpp"
#include "support/error.hpp"

namespace fusejit {

/// The values of an op's variables. Kernels are planned from its parameters alone, whether those
/// come from a call or from a manifest.
class Spec {
 public:
  struct Variant {
    const OpKernel* kernel;
    int index;
  };

  /// Checks and settles the given parameters and the others' fallbacks.
  Spec(const Op& op, const Params& given);

  const Op& op() const { return *op_; }
  int size(Name name) const { return values_[find(name)]; }
  bool flag(Name name) const { return values_[find(name)] != 0; }
  float real(Name name) const { return std::bit_cast<float>(size(name)); }
  DType dtype(Name name = "dtype") const { return static_cast<DType>(size(name)); }
  Activation activation() const { return static_cast<Activation>(size("activation")); }
  void set(Name name, auto value) { assign(find(name), bits_of(value)); }

  /// Equal for calls that need the same kernels.
  std::string_view key() const {
    return {reinterpret_cast<const char*>(&op_),
            sizeof(void*) + op_->signature.params * sizeof(int)};
  }

  /// A copy that has passed Op::settle.
  Spec settled() const;
  Params params() const;

  /// All that a call can need, whatever its batch, length, strides and alignment.
  std::vector<Variant> variants(Arch arch) const;
  Program plan(Variant variant, Arch arch) const;

  /// For plans: `entry<Spec>` of templates/`file`.cuh, where Spec has the parameters and
  /// `constants`.
  Program program(std::string_view file, std::string_view entry, Params constants = {}) const {
    return builtin_program(op_->name, file, entry, params(), std::move(constants));
  }

  static int bits_of(float value) { return std::bit_cast<int>(value + 0.0f); }  // -0 becomes 0.
  static int bits_of(auto value) { return static_cast<int>(value); }

 protected:
  explicit Spec(const Op& op) : op_(&op) {
#pragma GCC unroll 32  // Cleared whole, it takes a string instruction that is slow to start.
    for (int& value : values_) value = 0;
  }

  static std::size_t find(Name name, const Signature::Names& names) {
    const std::size_t place = names.places[names.slot(name.hash)];
    if (names.hashes[place] != name.hash) reject("the op's signature has no {}", +name.text);
    return place;
  }
  std::size_t find(Name name) const { return find(name, op_->signature.variable_names); }

  void assign(std::size_t variable, int value) {
    values_[variable] = value;
    assigned_ |= set_of(variable);
  }

  const Op* op_;
  std::array<int, Signature::capacity> values_;
  Set assigned_ = 0;
};

/// Throws unless `dtype` is one that built-in ops store: fp32, fp16 or bf16.
void check_storage_type(std::string_view name, DType dtype);

/// Throws, for a size that is outside its variable's range or below `least`.
[[noreturn]] void reject_size(const Variable& variable, std::int64_t size, int least = 0);

}  // namespace fusejit
