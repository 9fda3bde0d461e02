#include <cmath>
#include <random>

#include "tests/gpu/harness.hpp"

namespace fusejit::test::norm_backward_tests {
namespace {

/// What makes a case fused_add_rms_norm's, whose residual_out is x.
struct Add {
  float alpha = 1;
  bool fp32_residual = false;
  bool has_dsum = true, has_dresidual = true;
  Layout dsum = {}, dresidual = {};
};

struct Case {
  Dims shape;
  DType dtype = DType::bf16;
  std::optional<DType> weight = dtype;
  bool weight_grad = true;
  RmsNormOptions options = {};
  Layout x = {}, dy = {}, dx = {}, weights = {};
  bool in_place = false;
  std::optional<Add> add = {};
};

struct Gradients {
  std::vector<double> dx, dweight, dresidual = {};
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

Gradients run(const Case& c, const Engine& with = engine()) {
  const auto width = static_cast<std::size_t>(c.shape.back());
  INFO("width ", width, ", ", std::string(name_of(c.dtype)));
  const Add add = c.add.value_or(Add{.has_dsum = false, .has_dresidual = false});
  const DType weight_type = c.weight.value_or(c.dtype);
  const DType residual_type = add.fp32_residual ? DType::fp32 : c.dtype;
  const Dims residual_shape = c.add ? c.shape : Dims{0};
  Array x(residual_type, c.shape, c.x), dy(c.dtype, c.shape, c.dy);
  Array weight(weight_type, {width}, c.weights), dsum(residual_type, residual_shape, add.dsum);
  const Array own_dx(c.dtype, c.shape, c.dx), dweight(weight_type, {width}, c.weights);
  const Array own_dresidual(residual_type, residual_shape, add.dresidual);
  const Array &dx = c.in_place ? dy : own_dx, &dresidual = c.in_place ? dsum : own_dresidual;
  std::vector<double> factors = weight.fill(random_values(width, 2)).values();
  for (double& factor : factors) factor = c.weight ? factor + c.options.weight_offset : 1;
  auto [exact, terms] =
      reference(x.fill(random_values(x.size(), 1)).values(),
                dy.fill(random_values(x.size(), 3)).values(), factors, c.options.eps);
  const std::vector<double> dsums = dsum.fill(random_values(dsum.size(), 4)).values();
  for (std::size_t i = 0; i < dsums.size(); ++i) {
    exact.dx[i] += add.has_dsum ? dsums[i] : 0;
    terms.dx[i] += add.has_dsum ? std::abs(dsums[i]) : 0;
    exact.dresidual.push_back(add.alpha * exact.dx[i]);
    terms.dresidual.push_back(std::abs(add.alpha) * terms.dx[i]);
  }

  const bool wanted = c.weight && c.weight_grad;
  const auto measure = c.add ? fused_add_rms_norm_backward_workspace : rms_norm_backward_workspace;
  const std::size_t bytes = wanted ? measure(dy.tensor()) : 0;
  const Array workspace(DType::fp32, {bytes / 4});
  if (c.add) {
    fused_add_rms_norm_backward(
        with, nullptr, dx.tensor(), dresidual.tensor_if(add.has_dresidual),
        dweight.tensor_if(wanted), dy.tensor(), dsum.tensor_if(add.has_dsum), x.tensor(),
        weight.tensor_if(c.weight.has_value()), {workspace.tensor().data, bytes},
        {c.options.eps, add.alpha, c.options.weight_offset});
  } else {
    rms_norm_backward(with, nullptr, dx.tensor(), dweight.tensor_if(wanted), dy.tensor(),
                      x.tensor(), weight.tensor_if(c.weight.has_value()),
                      {workspace.tensor().data, bytes}, c.options);
  }

  Gradients got{dx.values(), wanted ? dweight.values() : std::vector<double>(),
                add.has_dresidual ? dresidual.values() : std::vector<double>()};
  CHECK_LE(worst_error(c.dtype, got.dx, exact.dx, terms.dx), 1.0);
  CHECK_LE(worst_error(weight_type, got.dweight, exact.dweight, terms.dweight), 1.0);
  CHECK_LE(worst_error(residual_type, got.dresidual, exact.dresidual, terms.dresidual), 1.0);
  for (const Array* array : {&dx, &dresidual, &dweight, &workspace}) CHECK(array->guards_intact());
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

TEST_CASE("fused_add_rms_norm_backward matches fp64 on random types and options and layouts") {
  std::mt19937 random(13);
  const auto one_in = [&](unsigned n) { return random() % n == 0; };
  for (int round = 0; round < 50; ++round) {
    CAPTURE(round);
    Case c{.shape = random_shape(random), .dtype = storage_types[random() % 3]};
    Add& add = c.add.emplace(Add{one_in(2) ? 1.0f : -0.3f, one_in(3), !one_in(4), !one_in(4)});
    for (Layout* layout : {&c.x, &c.dy, &c.dx, &add.dsum, &add.dresidual}) {
      if (round % 2 > 0) *layout = random_layout(c.shape, random);
    }
    c.weight = one_in(4) ? std::nullopt : std::optional(storage_types[random() % 3]);
    c.options.weight_offset = c.weight && one_in(3) ? 1 : 0;
    c.in_place = one_in(4);
    run(c);
  }
}

TEST_CASE("fused_add_rms_norm_backward gives the same bits aligned or not") {
  for (const Dims& shape : {Dims{70001, 8}, Dims{1101, 2048}, Dims{270, 8200}, Dims{2, 65536}}) {
    for (const bool fp32_residual : {false, true}) {
      const Gradients aligned =
          run({.shape = shape, .in_place = true, .add = Add{0.5f, fp32_residual}});
      CHECK(
          run({.shape = shape,
               .add = Add{.alpha = 0.5f, .fp32_residual = fp32_residual, .dsum = {.shift = 1}}}) ==
          aligned);
    }
  }
  run({.shape = {37, 768}, .add = Add{.dresidual = {.shift = 1}}});
  run({.shape = {6, 768}, .dy = {{0, 0}}, .add = Add{.dsum = {{0, 0}}}});
  CHECK(run({.shape = {0, 768}, .add = Add{}}).dweight == std::vector<double>(768));
}

TEST_CASE("the norms' gradients match fp64 on the code for sm_80") {
  for (const int width : {128, 4096}) {  // Wider rows are launched in other ways there.
    const std::string params = formatted(" hidden={} dtype=bf16", width);
    run({.shape = {140, width}}, engine_as_sm_80("rms_norm_backward" + params));
    run({.shape = {140, width}, .add = Add{}},
        engine_as_sm_80("fused_add_rms_norm_backward" + params));
  }
}

TEST_CASE("rms_norm_backward takes many rows in a cluster of every size" *
          doctest::test_suite("large")) {
  for (const int width : {5120, 11008, 18944, 32768, 40960}) run({.shape = {400, width}});
}

TEST_CASE("rms_norm_backward gives the same bits when blocks take many rows") {
  for (const Dims& shape : {Dims{70001, 8}, Dims{20011, 128}, Dims{1201, 2048}, Dims{301, 8200}}) {
    const Gradients first = run({.shape = shape});
    CHECK(run({.shape = shape, .in_place = true}) == first);
    CHECK(run({.shape = shape, .x = {.shift = 1}}) == first);
  }
}

TEST_CASE("rms_norm_backward takes odd widths and shifted pointers") {
  for (const int width : {1, 7, 111, 768, 3584, 4097}) {
    const Gradients aligned = run({.shape = {37, width}});
    CHECK(run({.shape = {37, width}, .dy = {.shift = 1}}) == aligned);
    CHECK(run({.shape = {37, width}, .dx = {.shift = 1}}) == aligned);
    CHECK(run({.shape = {37, width}, .weights = {{2}, 1}}) == aligned);
  }
}

TEST_CASE("rms_norm_backward takes very wide rows") {
  for (const int width : {16384, 65536, 1 << 20}) run({.shape = {2, width}, .weight = DType::fp32});
}

TEST_CASE("rms_norm_backward writes dweight itself when one block takes all rows") {
  for (const Dims& shape :
       {Dims{11, 64}, Dims{1, 111}, Dims{1, 4096}, Dims{1, 18944}, Dims{40960}}) {
    const Gradients aligned = run({.shape = shape, .weight = DType::fp32});
    CHECK(run({.shape = shape, .weight = DType::fp32, .weights = {{2}, 1}}) == aligned);
  }
}

TEST_CASE("rms_norm_backward takes more unevenly spaced rows than it has blocks" *
          doctest::test_suite("large")) {
  run({.shape = {24, 24, 24, 4096}, .x = {{4096, 24 * 4096, 576 * 4096, 1}}});
}

TEST_CASE("rms_norm_backward takes the zero-stride gradient of a sum") {
  run({.shape = {6, 4, 128}, .x = {{3 * 512, 128, 1}}, .dy = {{0, 0, 0}}});
}

TEST_CASE("rms_norm_backward of no rows gives a zero weight gradient") {
  CHECK(run({.shape = {0, 128}}).dweight == std::vector<double>(128));
  CHECK(run({.shape = {3, 0}}).dweight.empty());
}

}  // namespace fusejit::test::norm_backward_tests
