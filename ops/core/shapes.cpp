// The part of a Call that holds its tensors' types, shapes and layouts to the signature.
#include "ops/core/call.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

Call::Origin origin_of(std::size_t tensor, std::size_t axis, int times = 1) {
  return {static_cast<std::uint8_t>(tensor), static_cast<std::uint8_t>(axis),
          static_cast<std::uint16_t>(times)};
}

[[noreturn]] void reject_type(const std::string& name, DType given, DType wanted) {
  reject("{} is {}; it must be {}", name, name_of(given), name_of(wanted));
}

}  // namespace

[[gnu::flatten, gnu::noinline]] void Call::check_shapes() {
  const Signature& signature = op_->signature;
  for (std::size_t i = checked_; i < count_; ++i) {
    const int presence = signature.tensors[i].presence;
    if (presence >= 0) assign(presence, tensors_[i].present());
    if (presence >= 0 && !tensors_[i].present()) absent_ |= set_of(presence);
  }
  within(op_->name, [&] {
    const std::size_t first = checked_;
    if (first == 0) check_inputs();
    while (checked_ < count_) check_tensor(checked_++);
    for (std::size_t i = first; kind_ == Kind::real && i < count_; ++i) check_layout(i);
  });
}

void Call::check_inputs() {
  const Signature& signature = op_->signature;
  // A gradient that comes first is checked after its model, so that an error blames the right one.
  const std::size_t first = std::max(signature.tensors[0].model, 0);
  for (std::size_t i = first; i < signature.inputs; ++i) check_tensor(i);
  for (std::size_t i = 0; i < first; ++i) check_tensor(i);
  checked_ = signature.inputs;
  for (std::size_t i = std::countr_one(assigned_); i < signature.params; ++i) {
    const int follows = signature.variables[i].follows;
    if ((assigned_ & set_of(i)) == 0 && follows >= 0) assign(i, values_[follows]);
  }
  for (const int variable : signature.options) {
    const Variable& option = signature.variables[variable];
    const std::int64_t given = values_[variable];
    if (option.type != Variable::Type::activation) continue;
    if (given >= std::ssize(activation_names)) reject("{} is not an Activation", given);
    if ((option.activations & set_of(given)) == 0)
      reject("the activation is {}; it must be {}", activation_names[given],
             join(option.choices(), " or "));
  }
  if (op_->check) op_->check(*this);
}

void Call::check_tensor(std::size_t index) {
  const auto& declared = op_->signature.tensors;
  const Signature::Tensor& its = declared[index];
  Operand& tensor = tensors_[index];
  if (!tensor.present()) {
    if (kind_ == Kind::real && !its.is_optional && its.model >= 0 && tensors_[its.model].present())
      reject("{} is given, so {} must be too", declared[its.model].name, its.name);
    return;
  }
  if (its.model >= 0) {
    const Operand& model = tensors_[its.model];
    if (!model.present()) reject("{} is given, but {} is not", its.name, declared[its.model].name);
    if (tensor.dtype() != model.dtype()) reject_type(its.name, tensor.dtype(), model.dtype());
    if (tensor.shape() != model.shape()) {
      reject("{} has shape {}; it must be {}, as {} is", its.name, to_text(tensor.shape()),
             to_text(model.shape()), declared[its.model].name);
    }
  } else {
    const std::size_t rank = tensor.shape().size();
    const auto form = std::ranges::find_if(its.forms, [&](const Signature::Form& each) {
      const std::size_t named = each.dimensions.size();
      return (each.has_rows ? rank >= named : rank == named) && allows(each);
    });
    if (form == its.forms.end()) reject_shape(index);
    check_type(index, *form);
    if (!matches(index, *form)) reject_shape(index);
  }
  if (kind_ == Kind::real) tensor.measure(its.name);
}

void Call::check_layout(std::size_t index) {
  const auto& declared = op_->signature.tensors;
  const Operand& tensor = tensors_[index];
  if (device_ == current_device) device_ = tensor.device();
  if (tensor.device() != device_ && tensor.device() != current_device) {
    const auto placed = std::ranges::find(tensors_, device_, &Operand::device) - tensors_.begin();
    reject("{} is on device {}, but {} is on device {}", declared[placed].name, device_,
           declared[index].name, tensor.device());
  }
  if (declared[index].is_written && !tensor.contiguous() && !tensor.has_distinct_elements()) {
    reject("{} has shape {} and strides {}, so its elements overlap; an output's must not",
           declared[index].name, to_text(tensor.shape()), to_text(tensor.tensor().strides));
  }
}

bool Call::allows(const Signature::Form& form) const {
  return (form.with & absent_) == 0 && (form.without & assigned_ & ~absent_) == 0;
}

void Call::check_type(std::size_t index, const Signature::Form& form) {
  const std::string& name = op_->signature.tensors[index].name;
  const DType dtype = tensors_[index].dtype();
  if (form.fixed || (form.type >= 0 && (assigned_ & set_of(form.type)) != 0)) {
    if (dtype != dtype_of(form)) reject_type(name, dtype, dtype_of(form));
    return;
  }
  if (dtype != DType::fp64 || kind_ != Kind::cpu_shapes) check_storage_type(name, dtype);
  if (form.type >= 0) assign(form.type, bits_of(dtype));
}

std::span<const std::int64_t> Call::row_sizes() const {
  const Dims& shape = tensors_[rows_origin_.tensor].shape();
  return {shape.begin(), rows_ < 0 ? 0 : shape.size() - rows_origin_.axis};
}

bool Call::is_known(const Signature::Dimension& dimension) const {
  return dimension.variable < 0 || (assigned_ & set_of(dimension.variable)) != 0;
}

std::int64_t Call::size_of(const Signature::Dimension& dimension) const {
  const auto [variable, times, plus, per] = dimension;
  const std::int64_t size = (variable < 0 ? 0 : std::int64_t{values_[variable]}) * times + plus;
  return per == 1 ? size : divide_up(size, per);
}

/// The first tensor that has a size sets it, and the others must agree.
bool Call::matches(std::size_t index, const Signature::Form& form) {
  const Dims& shape = tensors_[index].shape();
  std::size_t axis = shape.size() - form.dimensions.size();
  const bool shares_rows = form.has_rows && !form.broadcasts;
  if (shares_rows && rows_ < 0) {
    rows_ = 1;
    rows_origin_ = origin_of(index, form.dimensions.size());
    for (const std::int64_t size : row_sizes()) {
      if (size < 0 || __builtin_mul_overflow(rows_, size, &rows_))
        reject("no tensor in memory has the shape {}", to_text(shape));
    }
  } else if (shares_rows && !std::ranges::equal(row_sizes(), std::span(shape.begin(), axis))) {
    return false;
  }
  if (form.without != 0) assign(std::countr_zero(form.without), 1);
  absent_ |= form.without;
  for (const Signature::Dimension& dimension : form.dimensions) {
    if (const int variable = dimension.variable; !is_known(dimension)) {
      const std::int64_t size = dimension.times == 1 ? shape[axis] : shape[axis] / dimension.times;
      if (size * dimension.times != shape[axis]) return false;
      const Variable& range = op_->signature.variables[variable];
      if (size < range.least || size > range.most) [[unlikely]] {
        within(formatted("{} has shape {}", op_->signature.tensors[index].name, to_text(shape)),
               [&] { reject_size(range, size); });
      }
      assign(variable, bits_of(size));
      origins_[variable] = origin_of(index, shape.size() - axis, dimension.times);
    }
    if (shape[axis++] != size_of(dimension)) return false;
  }
  return true;
}

[[gnu::noinline]] void Call::reject_shape(std::size_t index) const {
  const Signature::Tensor& its = op_->signature.tensors[index];
  const Dims& shape = tensors_[index].shape();
  if (shape.empty()) reject("{} has no dimensions; it needs at least one", its.name);
  std::vector<std::string> wanted;
  std::size_t rank = SIZE_MAX;
  for (const Signature::Form& form : its.forms) {
    // The first form of a rank is the only one that is tried.
    if (!allows(form) || std::exchange(rank, form.dimensions.size()) == form.dimensions.size())
      continue;
    std::vector<std::string> sizes;
    if (form.has_rows && (form.broadcasts || rows_ < 0 || rows_origin_.tensor == index)) {
      sizes.emplace_back("...");
    } else if (form.has_rows) {
      for (const std::int64_t size : row_sizes()) sizes.push_back(std::to_string(size));
    }
    const bool is_close =
        form.has_rows || form.dimensions.size() == shape.size() ||
        std::ranges::all_of(form.dimensions, [&](auto each) { return is_known(each); });
    for (const Signature::Dimension& each : form.dimensions) {
      const auto name = [&] { return op_->signature.variables[each.variable].name; };
      sizes.push_back(each.variable < 0 || (is_close && is_known(each))
                          ? std::to_string(size_of(each))
                      : each.times > 1 ? formatted("{} * {}", each.times, name())
                      : each.plus != 0 ? formatted("{} - {}", name(), -each.plus)
                      : each.per > 1   ? formatted("{} / {}", name(), each.per)
                                       : name());
    }
    wanted.push_back('[' + join(sizes, ", ") + ']');
    if (form.has_rows) break;  // It would have taken any rank.
  }
  reject("{} has shape {}; it must be {}", its.name, to_text(shape), join(wanted, " or "));
}

bool Call::is_wanted(const Signature::Tensor& output) const {
  return (output.presence < 0 || values_[output.presence] != 0) &&
         (output.model < 0 || tensors_[output.model].present());
}

const Signature::Form& Call::form_of(const Signature::Tensor& output) const {
  return *std::ranges::find_if(output.forms, [&](const auto& each) { return allows(each); });
}

DType Call::dtype_of(const Signature::Form& form) const {
  if (!form.fixed) return static_cast<DType>(values_[form.type]);
  return form.fixed == DType::fp32 && tensors_[0].dtype() == DType::fp64 ? DType::fp64
                                                                         : *form.fixed;
}

Dims Call::shape_of(const Signature::Form& form) const {
  Dims shape = form.has_rows ? Dims(row_sizes()) : Dims();
  for (const auto& each : form.dimensions) shape.push_back(size_of(each));
  return shape;
}

}  // namespace fusejit
