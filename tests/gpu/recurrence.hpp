/// For tests that run a recurrence on the same values in several layouts, or with other code.
#pragma once

#include <cmath>
#include <deque>

#include "tests/gpu/harness.hpp"

namespace fusejit::test {

using Results = std::vector<std::vector<double>>;

class Operands {
 public:
  /// The seed 0 makes them contiguous.
  explicit Operands(unsigned layout_seed) : is_plain_(layout_seed == 0), random_(layout_seed) {
    CUDA(cudaMemcpy(offsets_.as(), std::array{0, 70, length - 10}.data(), 3 * sizeof(int),
                    cudaMemcpyHostToDevice));
  }

  /// With a `size`, its elements are about that, and have its sign.
  Tensor input(DType dtype, const Dims& shape, double size = 0) {
    Array& array = add(inputs_, dtype, shape);
    std::vector<double> values = random_values(array.size(), static_cast<unsigned>(inputs_.size()));
    for (double& value : values) value = size == 0 ? value : size * std::exp(value);
    return array.fill(values).tensor();
  }
  Tensor like(const ConstTensor& model) { return add(outputs_, model.dtype, model.shape).tensor(); }
  ConstTensor offsets() const { return {offsets_.as(), DType::int32, {sequences + 1}}; }

  Results results() const {
    Results all;
    for (const Array& output : outputs_) {
      CHECK(output.guards_intact());
      all.push_back(output.values());
    }
    return all;
  }

  static constexpr int length = 1500, sequences = 2;

 private:
  Array& add(std::deque<Array>& all, DType dtype, const Dims& shape) {
    return all.emplace_back(dtype, shape, is_plain_ ? Layout() : random_layout(shape, random_));
  }

  bool is_plain_;
  std::mt19937 random_;
  std::deque<Array> inputs_, outputs_;
  DeviceMemory offsets_{3 * sizeof(int)};
};

/// Of each result, the norm of the difference is less than this part of its own.
inline void check_near(const Results& found, const Results& own, double part) {
  for (std::size_t result = 0; result < own.size(); ++result) {
    double difference = 0, size = 0;
    for (std::size_t i = 0; i < own[result].size(); ++i) {
      difference += std::pow(found[result][i] - own[result][i], 2);
      size += std::pow(own[result][i], 2);
    }
    CHECK_LT(std::sqrt(difference / size), part);
  }
}

}  // namespace fusejit::test
