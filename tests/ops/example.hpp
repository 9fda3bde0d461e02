/// A valid call of any op, found from its signature, on tensors with made-up pointers.
#pragma once

#include <random>

#include "ops/core/call.hpp"
#include "tests/ops/fake_tensors.hpp"

namespace fusejit::test {

class Example {
 public:
  /// Of the calls that are tried, it is the valid one with the most tensors.
  Example(const Op& op, const Communicator& group) : op_(&op), group_(&group) {
    std::mt19937 random(1);
    std::ptrdiff_t most = 0;
    for (int round = 0; round < 3000; ++round) {
      Example tried = *this;
      tried.draw(random);
      const auto count =
          std::ranges::count_if(tried.tensors, [](auto& it) { return it.has_value(); });
      if (count <= most || !tried.is_valid()) continue;
      most = count;
      *this = std::move(tried);
    }
    REQUIRE_GT(most, 0);
  }

  Call call() const {
    Call made(*op_);
    for (const std::optional<Tensor>& tensor : tensors) made.add(tensor);
    for (std::size_t i = 0; const int variable : op_->signature.options) {
      const bool is_group = op_->signature.variables[variable].type == Variable::Type::communicator;
      is_group ? made.add(group_) : made.add(options_[i]);
      ++i;
    }
    return made;
  }

  void run(const Engine& engine) const {
    call().run(engine, nullptr, {at(99, {}).data, std::size_t{1} << 36});
  }

  std::vector<std::optional<Tensor>> tensors;

 private:
  void draw(std::mt19937& random) {
    using enum Variable::Type;
    const Signature& its = op_->signature;
    std::vector<std::int64_t> values;
    for (const Variable& variable : its.variables) {
      const std::int64_t size = std::array{2, 2, 3, 4, 8, 16}[random() % 6];
      values.push_back(variable.type == integer ? size
                       : variable.type == dtype ? Spec::bits_of(DType::bf16)
                       : variable.type == real  ? Spec::bits_of(size > 2 ? 0.5f : 0.0f)
                                                : size % 2);
    }
    options_.clear();
    for (const int option : its.options) options_.push_back(values[option]);
    tensors.assign(its.tensors.size(), std::nullopt);
    for (const bool has_model : {false, true, true}) {
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        const Signature::Tensor& tensor = its.tensors[i];
        if (has_model != (tensor.model >= 0) || (tensor.is_optional && random() % 6 == 0)) continue;
        tensors[i] = has_model ? tensors[tensor.model]
                               : with_form(tensor.forms[random() % tensor.forms.size()], values);
        if (tensors[i]) tensors[i]->data = at(i + 1, {}).data;
      }
    }
  }

  static Tensor with_form(const Signature::Form& form, const std::vector<std::int64_t>& values) {
    Tensor tensor{nullptr, form.fixed.value_or(DType::bf16), form.has_rows ? Dims(3, 2) : Dims()};
    for (const auto& [variable, times, plus, per] : form.dimensions)
      tensor.shape.push_back(divide_up(values[variable] * times + plus, per));
    return tensor;
  }

  bool is_valid() const try {
    Call made = call();
    made.check();
    made.settled();
    return true;
  } catch (const Error&) {
    return false;
  }

  const Op* op_;
  const Communicator* group_;
  std::vector<std::int64_t> options_;
};

}  // namespace fusejit::test
