#include <algorithm>
#include <cmath>
#include <numbers>

#include "tests/gpu/harness.hpp"

namespace fusejit::test::act_and_mul_tests {
namespace {

using enum Activation;
constexpr std::array activations{silu, gelu, gelu_tanh, relu, none};

/// Each activation is a gate(a). This is that gate and its slope.
std::pair<double, double> gate(Activation activation, double a) {
  const auto logistic = [](double x, double slope) {
    const double s = 1 / (1 + std::exp(-x));
    return std::pair{s, s / (1 + std::exp(x)) * slope};
  };
  const double k = 2 * std::sqrt(2 / std::numbers::pi);
  if (activation == none) return {1, 0};
  if (activation == silu) return logistic(a, 1);
  if (activation == relu) return {a > 0 ? 1 : 0, 0};
  if (activation == gelu_tanh)
    return logistic(k * (a + 0.044715 * a * a * a), k * (1 + 3 * 0.044715 * a * a));
  return {std::erfc(-a / std::numbers::sqrt2) / 2,
          std::exp(-a * a / 2) / std::sqrt(2 * std::numbers::pi)};
}

struct Results {
  std::vector<double> out, da, db;
  bool operator==(const Results&) const = default;
};

void check_against_fp64(const Results& got, DType dtype, Activation activation,
                        const std::vector<double>& a, const std::vector<double>& b,
                        const std::vector<double>& dy) {
  Results exact{a, a, a}, terms = exact;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const auto [g, slope] = gate(activation, a[i]);
    exact.out[i] = a[i] * g * b[i];
    exact.da[i] = dy[i] * (g + a[i] * slope) * b[i];
    exact.db[i] = dy[i] * a[i] * g;
    // An exponential magnifies its argument's rounding, and fp32 underflows in the far tail. For
    // 16-bit types, approximations add up to 4e-6.
    const double size = std::min(std::abs(a[i]), 20.0), underflow = 1e-28;
    const double gain = (dtype == DType::fp32 ? 1 : 4) * (a[i] < 0 ? 1 + size * size : 1);
    terms.out[i] = gain * std::abs(exact.out[i]) + underflow;
    terms.db[i] = gain * std::abs(exact.db[i]) + underflow;
    terms.da[i] =
        gain * std::abs(dy[i] * b[i]) * (a[i] > 0 ? 1 + size : g - a[i] * slope) + underflow;
  }
  CHECK_LE(worst_error(dtype, got.out, exact.out, terms.out), 1.0);
  CHECK_LE(worst_error(dtype, got.da, exact.da, terms.da), 1.0);
  CHECK_LE(worst_error(dtype, got.db, exact.db, terms.db), 1.0);
}

struct Case {
  Dims shape;
  DType dtype = DType::bf16;
  Activation activation = silu;
  Layout a = {}, b = {}, dy = {}, out = {}, da = {}, db = {};
  bool in_place = false;
  std::vector<double> values = {};  ///< Of a, with b and dy all ones. Random if empty.
};

Results run(const Case& c, const Engine& forward = engine(), const Engine& backward = engine()) {
  INFO("width ", c.shape.back(), ", ", std::string(name_of(c.dtype)), ", activation ",
       static_cast<int>(c.activation));
  Array a(c.dtype, c.shape, c.a), b(c.dtype, c.shape, c.b), dy(c.dtype, c.shape, c.dy);
  const Array own_out(c.dtype, c.shape, c.out), own_da(c.dtype, c.shape, c.da),
      own_db(c.dtype, c.shape, c.db);
  const auto other = [&](unsigned seed) {
    return c.values.empty() ? random_values(a.size(), seed) : std::vector<double>(a.size(), 1);
  };
  const auto as = a.fill(c.values.empty() ? random_values(a.size(), 1, 3) : c.values).values();
  const auto bs = b.fill(other(2)).values(), dys = dy.fill(other(3)).values();
  const Array &out = c.in_place ? a : own_out, &da = c.in_place ? b : own_da,
              &db = c.in_place ? dy : own_db;

  Results got;
  act_and_mul(forward, nullptr, out.tensor(), a.tensor(), b.tensor(), {c.activation});
  got.out = out.values();
  act_and_mul_backward(backward, nullptr, da.tensor(), db.tensor(), dy.tensor(),
                       a.fill(as).tensor(), b.tensor(), {c.activation});
  got.da = da.values();
  got.db = db.values();
  check_against_fp64(got, c.dtype, c.activation, as, bs, dys);
  for (const Array* array : {&out, &da, &db}) CHECK(array->guards_intact());
  return got;
}

/// Every other run of `width` values, starting with the first or the second.
std::vector<double> half_of(const std::vector<double>& packed, std::size_t width, unsigned which) {
  std::vector<double> half;
  for (std::size_t i = 0; i < packed.size(); ++i) {
    if (i / width % 2 == which) half.push_back(packed[i]);
  }
  return half;
}

}  // namespace

TEST_CASE("act_and_mul and its gradients match fp64 on random types and shapes and layouts") {
  std::mt19937 random(41);
  for (std::size_t round = 0; round < 48; ++round) {
    CAPTURE(round);
    Case c{.shape = random_shape(random),
           .dtype = storage_types[round % 3],
           .activation = activations[round % activations.size()],
           .in_place = random() % 4 == 0};
    for (Layout* layout : {&c.a, &c.b, &c.dy, &c.out, &c.da, &c.db}) {
      if (round >= 15 && random() % 2 == 0) *layout = random_layout(c.shape, random);
    }
    run(c);
  }
}

TEST_CASE("act_and_mul takes packed halves in any layout") {
  std::mt19937 random(43);
  for (std::size_t round = 0; round < 24; ++round) {
    CAPTURE(round);
    const DType dtype = storage_types[round % 3];
    const Activation activation = activations[round % activations.size()];
    const Dims shape = random_shape(random);
    Dims packed = shape;
    packed[packed.size() - 1] *= 2;
    const auto layout = [&] { return round % 2 == 0 ? Layout{} : random_layout(packed, random); };
    Array x(dtype, packed, layout()), dy(dtype, shape);
    const Array out(dtype, shape), separate(dtype, packed, layout());
    const Array& dx = round % 7 == 0 ? x : separate;
    const auto xs = x.fill(random_values(x.size(), 1, 3)).values();
    dy.fill(random_values(dy.size(), 2));

    act_and_mul_packed(engine(), nullptr, out.tensor(), x.tensor(), {activation});
    act_and_mul_packed_backward(engine(), nullptr, dx.tensor(), dy.tensor(), x.tensor(),
                                {activation});
    const auto width = static_cast<std::size_t>(shape.back());
    check_against_fp64(
        {out.values(), half_of(dx.values(), width, 0), half_of(dx.values(), width, 1)}, dtype,
        activation, half_of(xs, width, 0), half_of(xs, width, 1), dy.values());
    CHECK(dx.guards_intact());
  }
}

TEST_CASE("every activation is right on every finite 16-bit value") {
  for (const DType source : {DType::bf16, DType::fp16}) {
    std::vector<double> values = every_value(source);
    std::ranges::replace_if(values, [](double value) { return !std::isfinite(value); }, 0);
    for (const DType dtype : {source, DType::fp32}) {
      for (const Activation activation : activations)
        run({.shape = {64, 1024}, .dtype = dtype, .activation = activation, .values = values});
    }
  }
}

TEST_CASE("every activation keeps a NaN in its place") {
  for (const Activation activation : activations) {
    Array x(DType::bf16, {8});
    x.fill({0, NAN, 0, 0, 1, 1, 1, 1});
    const Array out(DType::bf16, {4});
    act_and_mul_packed(engine(), nullptr, out.tensor(), x.tensor(), {activation});
    CHECK(std::isnan(out.values()[1]));
    CHECK_EQ(std::ranges::count(out.values(), 0.0), 3);
  }
}

TEST_CASE("act_and_mul matches fp64 on the code for sm_80") {
  const std::string params = " width=4096 dtype=fp16 activation=gelu";
  run({.shape = {5, 4096}, .dtype = DType::fp16, .activation = gelu},
      engine_as_sm_80("act_and_mul" + params), engine_as_sm_80("act_and_mul_backward" + params));
}

TEST_CASE("act_and_mul checks each pointer's alignment and gives the same bits") {
  for (const int width : {1, 7, 111, 768, 3584, 4097}) {
    const Results aligned = run({.shape = {9, width}});
    for (const auto layout : {&Case::a, &Case::b, &Case::dy, &Case::out, &Case::da, &Case::db}) {
      Case c{.shape = {9, width}};
      (c.*layout).shift = 1;
      CHECK(run(c) == aligned);
    }
  }
}

TEST_CASE("act_and_mul takes any width and layout and number of rows") {
  for (const int width : {16384, 65536, (1 << 20) + 8}) run({.shape = {2, width}});
  const Results contiguous = run({.shape = {6, 4, 128}});
  CHECK(run({.shape = {24, 128}, .a = {{1, 24}}}) == contiguous);
  CHECK(run({.shape = {6, 4, 128}, .b = {{1536, 128, 1}}}) == contiguous);
  run({.shape = {6, 4, 128}, .b = {{0, 0, 1}}, .dy = {{0, 0, 0}}});
  CHECK(run({.shape = {0, 128}}).out.empty());
  CHECK(run({.shape = {3, 0}}).out.empty());
  run({.shape = {70000, 7}});
  run({.shape = {5, 640}});
}

}  // namespace fusejit::test::act_and_mul_tests
