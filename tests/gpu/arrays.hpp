/// For ops of many tensors: a set of them by name, in random layouts.
#pragma once

#include <map>
#include <string>

#include "tests/gpu/harness.hpp"

namespace fusejit::test {

using Values = std::vector<double>;

class Arrays {
 public:
  /// With a seed of 0 all are contiguous.
  explicit Arrays(unsigned seed) : random_(seed), is_plain_(seed == 0) {}

  /// Gives every tensor of three or more dimensions a unit stride on its last but one.
  void prefer_channel_last() { channel_last_ = true; }

  Tensor output(const std::string& name, DType dtype, const Dims& shape) {
    arrays_.erase(name);
    return arrays_.try_emplace(name, dtype, shape, layout_for(shape)).first->second.tensor();
  }

  /// Normally distributed.
  Tensor input(const std::string& name, DType dtype, const Dims& shape, double mean = 0) {
    const Tensor tensor = output(name, dtype, shape);
    Array& array = arrays_.at(name);
    Values values = random_values(array.size(), static_cast<unsigned>(arrays_.size()));
    for (double& value : values) value += mean;
    array.fill(values);
    return tensor;
  }

  /// The gradient of an input, which is called "d" and its name.
  Tensor gradient(const std::string& name) {
    const Tensor& input = arrays_.at(name).tensor();
    return output('d' + name, input.dtype, input.shape);
  }

  ConstTensor indices(const std::vector<int>& values, const Dims& shape) {
    const DeviceMemory& memory =
        *others_.emplace_back(std::make_unique<DeviceMemory>(4 * values.size()));
    CUDA(cudaMemcpy(memory.as(), values.data(), 4 * values.size(), cudaMemcpyHostToDevice));
    return {memory.as(), DType::int32, shape};
  }

  /// Poisoned, and with nothing to spare.
  Workspace workspace(std::size_t bytes) {
    return {others_.emplace_back(std::make_unique<DeviceMemory>(bytes))->as(), bytes};
  }

  Values operator[](const std::string& name) const { return arrays_.at(name).values(); }

  /// `terms` is the size of what was summed for each element.
  void check(const std::string& name, const Values& exact, const Values& terms) const {
    INFO(name);
    const Array& array = arrays_.at(name);
    CHECK_LE(worst_error(array.tensor().dtype, array.values(), exact, terms), 1.0);
    CHECK(array.guards_intact());
  }

 private:
  Layout layout_for(const Dims& shape) {
    if (!is_plain_ && !channel_last_) return random_layout(shape, random_);
    if (!channel_last_ || shape.size() < 3) return {};
    Dims swapped = shape;
    const std::size_t last = shape.size() - 1;
    std::swap(swapped[last], swapped[last - 1]);
    Layout layout{swapped};
    for (std::int64_t step = 1, dim = std::ssize(shape); dim-- > 0;) {
      layout.strides[static_cast<std::size_t>(dim)] = step;
      step *= swapped[static_cast<std::size_t>(dim)];
    }
    if (!is_plain_) layout = random_layout(swapped, random_);
    std::swap(layout.strides[last], layout.strides[last - 1]);
    return layout;
  }

  std::mt19937 random_;
  bool is_plain_, channel_last_ = false;
  std::map<std::string, Array> arrays_;
  std::vector<std::unique_ptr<DeviceMemory>> others_;
};

/// An fp64 number, beside the sum of the sizes of the terms that it is made of.
struct Bounded {
  Bounded(double value = 0) : value(value), terms(std::abs(value)) {}
  Bounded(double value, double terms) : value(value), terms(terms) {}

  friend Bounded operator+(Bounded a, Bounded b) { return {a.value + b.value, a.terms + b.terms}; }
  friend Bounded operator*(Bounded a, Bounded b) { return {a.value * b.value, a.terms * b.terms}; }
  void operator+=(Bounded other) { *this = *this + other; }

  double value, terms;
};

using Exact = std::vector<Bounded>;

inline void check(const Arrays& arrays, const std::string& name, const Exact& exact) {
  Values values, terms;
  for (const Bounded& each : exact) {
    values.push_back(each.value);
    terms.push_back(each.terms);
  }
  arrays.check(name, values, terms);
}

/// Their slopes are at most 1.1, and so they pass an error on at about its size.
inline Bounded silu_of(Bounded x) { return {x.value / (1 + std::exp(-x.value)), x.terms}; }

inline Bounded silu_slope(Bounded x) {
  const double s = 1 / (1 + std::exp(-x.value));
  return {s * (1 + x.value * (1 - s)), 1 + x.terms};
}

}  // namespace fusejit::test
