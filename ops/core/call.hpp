#pragma once

#include <memory>
#include <tuple>

#include "ops/core/operand.hpp"
#include "ops/core/spec.hpp"

namespace fusejit {

class Communicator;

/// One call of any op, and the one checker of its arguments. Errors name the op and the argument.
/// Nothing here allocates. It refers to the tensors that it is given.
class Call : public Spec {
 public:
  /// What the tensors are. Only the first kind has memory, and only the last may be fp64.
  enum class Kind : std::uint8_t { real, shapes, cpu_shapes };

  /// Where a size came from: the `axis`th from the end of a tensor's, which is `times` as large.
  struct Origin {
    std::uint8_t tensor, axis;
    std::uint16_t times;
  };

  /// Takes arguments in the signature's order. The flags that ask for outputs are left out.
  template <class... Arguments>
  explicit Call(const Op& op, const Arguments&... arguments) : Spec(op) {
    // Tensors first, while the compiler still knows each one's place.
    ((std::is_scalar_v<Arguments> ? void() : add(arguments)), ...);
    ((std::is_scalar_v<Arguments> ? add(arguments) : void()), ...);
  }

  /// Checked, from some of the inputs. Those that are left out are absent.
  template <class... Arguments>
  static Call of_shapes(const Op& op, const Arguments&... arguments) {
    Call call(op, arguments...);
    while (call.count_ < op.signature.inputs) call.add(std::nullopt);
    call.check(Kind::shapes);
    return call;
  }

  /// Adds the next tensor, or the next option.
  template <class Argument>
  void add(const Argument& argument) {
    if constexpr (std::is_scalar_v<Argument>) {
      const auto variable = static_cast<std::size_t>(op_->signature.options[options_++]);
      assign(variable, bits_of(argument));
      if constexpr (std::is_same_v<Argument, float>) {
        // One that is not baked in keeps the sign of its zero.
        if (variable >= op_->signature.params) assign(variable, std::bit_cast<int>(argument));
      }
    } else {
      std::construct_at(&tensors_[count_++], argument);
    }
  }
  void add(const Communicator* group) {
    communicator_ = group;
    skip_option();
  }
  void skip_option() { ++options_; }

  /// Puts a copy in an input's place.
  void replace(std::size_t index, const Tensor& copy) {
    (tensors_[index] = copy).measure("the copy");
  }

  /// Checks what has been added since the last time. The first time, that includes all the inputs.
  void check(Kind kind = Kind::real);

  /// Checks the rest, and that what is written overlaps nothing; and launches.
  void run(const Engine& engine, Stream stream, Workspace workspace = {});

  /// Once the inputs are checked, these say what outputs to make.
  bool is_wanted(const Signature::Tensor& output) const;
  const Signature::Form& form_of(const Signature::Tensor& output) const;
  DType dtype_of(const Signature::Form& form) const;
  Dims shape_of(const Signature::Form& form) const;
  std::size_t workspace_bytes() const {
    return op_->workspace && !is_idle() ? op_->workspace(*this) : 0;
  }

  /// For a call of shapes alone: where a variable's size came from, and where the rows end.
  Origin origin(int variable) const { return origins_[static_cast<std::size_t>(variable)]; }
  Origin rows_origin() const { return rows_origin_; }

  /// The product of the dimensions that "..." stands for.
  std::int64_t rows() const { return rows_; }
  int device() const { return device_; }
  const Communicator& communicator() const { return *communicator_; }
  void* workspace() const { return workspace_; }
  const Operand& operator[](Name name) const {
    return tensors_[find(name, op_->signature.tensor_names)];
  }

  /// The first ones, for a structured binding.
  template <std::size_t count>
  auto tensors() const {
    return [&]<std::size_t... i>(std::index_sequence<i...>) {
      return std::tie(tensors_[i]...);
    }(std::make_index_sequence<count>());
  }
  const Operand& tensor(std::size_t index) const { return tensors_[index]; }
  float real_option(std::size_t index) const {
    return std::bit_cast<float>(values_[op_->signature.options[index]]);
  }

 private:
  bool is_idle() const;
  void for_each_finding(auto visit);
  void recall_or_check();
  void check_shapes();
  void check_inputs();
  void check_layout(std::size_t index);
  void check_tensor(std::size_t index);
  void check_type(std::size_t index, const Signature::Form& form);
  bool matches(std::size_t index, const Signature::Form& form);
  bool allows(const Signature::Form& form) const;
  bool is_known(const Signature::Dimension& dimension) const;
  std::int64_t size_of(const Signature::Dimension& dimension) const;
  [[noreturn]] void reject_shape(std::size_t index) const;
  std::span<const std::int64_t> row_sizes() const;
  void check_memory(Workspace workspace);

  std::size_t count_ = 0, options_ = 0, checked_ = 0;
  Origin rows_origin_ = {};
  std::int64_t rows_ = -1;
  void* workspace_ = nullptr;
  const Communicator* communicator_ = nullptr;
  int device_ = current_device;
  Set absent_ = 0;  ///< The variables of optional dimensions and tensors that are not there.
  Kind kind_ = Kind::real;
  std::array<Origin, Signature::capacity> origins_;
  std::array<Operand, Signature::capacity> tensors_;
};

}  // namespace fusejit
