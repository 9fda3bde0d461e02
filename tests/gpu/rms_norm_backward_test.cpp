#include <cmath>
#include <random>

#include "tests/gpu/harness.hpp"

namespace fusejit::test {
namespace {

struct Case {
  Dims shape;
  DType dtype = DType::bf16;
  std::optional<DType> weight = dtype;
  bool weight_grad = true;
  RmsNormOptions options = {};
  Layout x = {}, dy = {}, dx = {}, weights = {};
  bool in_place = false;
};

struct Gradients {
  std::vector<double> dx, dweight;
  bool operator==(const Gradients&) const = default;
};

/// The fp64 gradients, and the sizes of the terms that each is a sum of.
std::pair<Gradients, Gradients> reference(const std::vector<double>& x,
                                          const std::vector<double>& dy,
                                          const std::vector<double>& factors, double eps) {
  const std::size_t width = factors.size();
  Gradients exact{x, std::vector<double>(width)};
  Gradients terms = exact;
  for (std::size_t first = 0; first < x.size(); first += width) {
    double squares = 0, products = 0, magnitudes = 0;
    for (std::size_t i = 0; i < width; ++i) {
      squares += x[first + i] * x[first + i];
      products += dy[first + i] * factors[i] * x[first + i];
      magnitudes += std::abs(dy[first + i] * factors[i] * x[first + i]);
    }
    const auto count = static_cast<double>(width);
    const double r = 1 / std::sqrt(squares / count + eps);
    for (std::size_t i = 0; i < width; ++i) {
      const double g = dy[first + i] * factors[i], n = x[first + i] * r;
      exact.dx[first + i] = r * (g - n * r * products / count);
      terms.dx[first + i] = r * (std::abs(g) + std::abs(n) * r * magnitudes / count);
      exact.dweight[i] += dy[first + i] * n;
      terms.dweight[i] += std::abs(dy[first + i] * n);
    }
  }
  return {exact, terms};
}

/// The largest error, as a fraction of half a unit in the last place plus 16 fp32 roundings of the
/// terms, which may cancel.
double worst_error(DType dtype, const std::vector<double>& got, const std::vector<double>& exact,
                   const std::vector<double>& terms) {
  double worst = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double error =
        std::abs(got[i] - exact[i]) / (ulp(dtype, exact[i]) / 2 + 16 * 0x1p-24 * terms[i]);
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

Gradients run(const Case& c) {
  const auto width = static_cast<std::size_t>(c.shape.back());
  INFO("width ", width, ", ", std::string(name_of(c.dtype)));
  const DType weight_type = c.weight.value_or(c.dtype);
  Array x(c.dtype, c.shape, c.x.strides, c.x.shift), dy(c.dtype, c.shape, c.dy.strides, c.dy.shift);
  Array weight(weight_type, {width}, c.weights.strides, c.weights.shift);
  const Array separate(c.dtype, c.shape, c.dx.strides, c.dx.shift);
  const Array& dx = c.in_place ? dy : separate;
  const Array dweight(weight_type, {width}, c.weights.strides, c.weights.shift);
  std::vector<double> factors = weight.fill(random_values(width, 2)).values();
  for (double& factor : factors) factor = c.weight ? factor + c.options.weight_offset : 1;
  const auto [exact, terms] =
      reference(x.fill(random_values(x.size(), 1)).values(),
                dy.fill(random_values(x.size(), 3)).values(), factors, c.options.eps);

  const bool wanted = c.weight && c.weight_grad;
  const std::size_t bytes = wanted ? rms_norm_backward_workspace(x.tensor()) : 0;
  const Array workspace(DType::fp32, {bytes / 4});
  rms_norm_backward(engine(), nullptr, dx.tensor(),
                    wanted ? std::optional(dweight.tensor()) : std::nullopt, dy.tensor(),
                    x.tensor(),
                    c.weight ? std::optional<ConstTensor>(weight.tensor()) : std::nullopt,
                    {workspace.tensor().data, bytes}, c.options);

  Gradients got{dx.values(), wanted ? dweight.values() : std::vector<double>()};
  CHECK_LE(worst_error(c.dtype, got.dx, exact.dx, terms.dx), 1.0);
  CHECK_LE(worst_error(weight_type, got.dweight, exact.dweight, terms.dweight), 1.0);
  for (const Array* array : {&dx, &dweight, &workspace}) CHECK(array->guards_intact());
  return got;
}

}  // namespace

TEST_CASE("rms_norm_backward matches fp64 for every type and option") {
  for (const DType dtype : storage_types) {
    run({.shape = {9, 1024}, .dtype = dtype, .weight = std::nullopt});
    run({.shape = {9, 1024}, .dtype = dtype, .weight_grad = false});
    run({.shape = {9, 1024},
         .dtype = dtype,
         .weight = DType::fp32,
         .options = {.eps = 0.25f, .weight_offset = 1}});
    run({.shape = {9, 64}, .dtype = dtype, .options = {.eps = 0}, .in_place = true});
  }
}

TEST_CASE("rms_norm_backward matches fp64 on random shapes and layouts") {
  std::mt19937 random(11);
  for (int round = 0; round < 50; ++round) {
    CAPTURE(round);
    Case c{.shape = random_shape(random), .dtype = storage_types[random() % 3]};
    for (Layout* layout : {&c.x, &c.dy, &c.dx}) {
      if (round % 3 > 0) *layout = random_layout(c.shape, random);
    }
    c.weight = random() % 4 == 0 ? std::nullopt : std::optional(storage_types[random() % 3]);
    c.in_place = random() % 4 == 0;
    run(c);
  }
}

TEST_CASE("K7: rms_norm_backward gives the same bits when blocks take many rows") {
  for (const Dims& shape : {Dims{70001, 8}, Dims{20011, 128}, Dims{1201, 2048}, Dims{301, 8200}}) {
    const Gradients first = run({.shape = shape});
    CHECK(run({.shape = shape, .in_place = true}) == first);
    CHECK(run({.shape = shape, .x = {.shift = 1}}) == first);
  }
}

TEST_CASE("K2: rms_norm_backward takes odd widths and shifted pointers") {
  for (const int width : {1, 7, 111, 768, 3584, 4097}) {
    const Gradients aligned = run({.shape = {37, width}});
    CHECK(run({.shape = {37, width}, .dy = {.shift = 1}}) == aligned);
    CHECK(run({.shape = {37, width}, .dx = {.shift = 1}}) == aligned);
    CHECK(run({.shape = {37, width}, .weights = {{2}, 1}}) == aligned);
  }
}

TEST_CASE("K3: rms_norm_backward takes very wide rows") {
  for (const int width : {16384, 65536, 1 << 20}) run({.shape = {2, width}, .weight = DType::fp32});
}

TEST_CASE("K4: rms_norm_backward takes the zero-stride gradient of a sum") {
  run({.shape = {6, 4, 128}, .x = {{3 * 512, 128, 1}}, .dy = {{0, 0, 0}}});
}

TEST_CASE("K6: rms_norm_backward of no rows gives a zero weight gradient") {
  CHECK(run({.shape = {0, 128}}).dweight == std::vector<double>(128));
  CHECK(run({.shape = {3, 0}}).dweight.empty());
}

TEST_CASE("K1: rms_norm_backward reaches offsets beyond 2^31" * doctest::test_suite("large")) {
  constexpr std::int64_t stride = (1 << 30) + 8, width = 4096;
  const DeviceMemory memory(2 * (2 * stride + 3 * width));
  const auto at = [&](int tensor, std::int64_t row = 0) {
    return memory.as<short>() + row * stride + tensor * width;
  };
  const auto view = [&](int tensor) {
    return Tensor{at(tensor), DType::bf16, {3, width}, {stride, 1}};
  };
  for (int row = 0; row < 3; ++row) {
    for (const int tensor : {0, 1})
      upload(at(tensor, row), DType::bf16,
             random_values(width, static_cast<unsigned>(2 * row + tensor)));
  }
  rms_norm_backward(engine(), nullptr, view(2), std::nullopt, view(1), view(0), std::nullopt, {});
  for (int row = 0; row < 3; ++row) {
    const auto values = [&](int tensor) { return download(at(tensor, row), DType::bf16, width); };
    const auto [exact, terms] =
        reference(values(0), values(1), std::vector<double>(width, 1), 1e-6f);
    CHECK_LE(worst_error(DType::bf16, values(2), exact.dx, terms.dx), 1.0);
  }
}

}  // namespace fusejit::test
