#include <algorithm>
#include <cmath>

#include "tests/gpu/harness.hpp"

namespace fusejit::test::rms_norm_split_rope_tests {
namespace {

constexpr DType fp8 = DType::fp8_e4m3;

struct Case {
  std::size_t batch = 2, length = 3, heads = 4, half = 64;
  bool shared_tables = false;
  DType dtype = DType::bf16;
  DType table_dtype = dtype, out_dtype = dtype;
  std::optional<DType> weight = dtype;
  RmsNormSplitRopeOptions options = {};
  Layout x = {}, cos = {}, sin = {}, out = {}, weights = {};
  bool in_place = false;

  std::size_t width() const { return 2 * heads * half; }
  Dims shape() const { return {batch, length, width()}; }
  Dims table_shape() const { return {shared_tables ? 1 : batch, heads, length, half}; }
};

std::vector<double> run(const Case& c, const Engine& with = engine()) {
  INFO(c.heads, " heads of ", 2 * c.half, ", ", std::string(name_of(c.dtype)));
  const std::size_t width = c.width();
  Array x(c.dtype, c.shape(), c.x), weight(c.weight.value_or(c.dtype), {width}, c.weights);
  Array cos(c.table_dtype, c.table_shape(), c.cos), sin(c.table_dtype, c.table_shape(), c.sin);
  const Array separate(c.out_dtype, c.shape(), c.out);
  const Array& out = c.in_place ? x : separate;
  const auto fill = [](Array& array, unsigned seed) {
    return array.fill(random_values(array.size(), seed)).values();
  };
  const auto xs = fill(x, 1), weights = fill(weight, 2), cs = fill(cos, 3), ss = fill(sin, 4);

  rms_norm_split_rope(with, nullptr, out.tensor(), x.tensor(), cos.tensor(), sin.tensor(),
                      weight.tensor_if(c.weight.has_value()), c.options);

  std::vector<double> exact(xs.size()), terms(xs.size());
  for (std::size_t row = 0; row < c.batch * c.length; ++row) {
    double squares = 0;
    for (const double value : std::span(xs).subspan(row * width, width)) squares += value * value;
    const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + c.options.eps);
    const auto v = [&](std::size_t i) {
      return xs[row * width + i] * scale * (c.weight ? weights[i] + c.options.weight_offset : 1);
    };
    const std::size_t b = c.shared_tables ? 0 : row / c.length;
    for (std::size_t i = 0; i < width; ++i) {
      const std::size_t head = i / (2 * c.half);
      const std::size_t entry =
          ((b * c.heads + head) * c.length + row % c.length) * c.half + i % c.half;
      const double own = v(i) * cs[entry];
      const double other = (i / c.half % 2 == 0 ? -v(i + c.half) : v(i - c.half)) * ss[entry];
      exact[row * width + i] = own + other;
      terms[row * width + i] = std::abs(own) + std::abs(other);
    }
  }
  auto result = out.values();
  CHECK_LE(worst_error(c.out_dtype, result, exact, terms), 1.0);
  CHECK(out.guards_intact());
  return result;
}

/// With x all ones and sin zero, the op converts each entry of cos to the output's type.
void check_conversions(DType from, DType to, bool as_sm_80) {
  INFO(std::string(name_of(from)), " to ", std::string(name_of(to)));
  const DType dtype = to == fp8 ? from : to;
  const std::vector<double> values = every_value(from);
  Array x(dtype, {1, 1024, 128}), cos(from, {1, 1, 1024, 64}), sin(from, {1, 1, 1024, 64});
  const Array out(to, {1, 1024, 128});
  x.fill(std::vector<double>(x.size(), 1));
  cos.fill(values);
  sin.fill(std::vector<double>(sin.size(), 0));
  const std::string op = formatted(
      "rms_norm_split_rope hidden=128 heads=1 eps=0 weight=false dtype={} table_dtype={} "
      "out_dtype={}",
      name_of(dtype), name_of(from), name_of(to));
  rms_norm_split_rope(as_sm_80 ? engine_as_sm_80(op) : engine(), nullptr, out.tensor(), x.tensor(),
                      cos.tensor(), sin.tensor(), std::nullopt, {.eps = 0});

  const std::vector<double> results = out.values();
  int wrong = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double got = results[i / 64 * 128 + i % 64], expected = round_to(to, values[i]);
    const bool same = got == expected && std::signbit(got) == std::signbit(expected);
    wrong += same || (std::isnan(got) && std::isnan(expected)) ? 0 : 1;
  }
  CHECK_EQ(wrong, 0);
}

}  // namespace

TEST_CASE("rms_norm_split_rope matches fp64 on random types and shapes and layouts") {
  std::mt19937 random(31);
  const auto one_in = [&](unsigned n) { return random() % n == 0; };
  for (int round = 0; round < 60; ++round) {
    CAPTURE(round);
    Case c{.batch = 1 + random() % 3,
           .length = 1 + random() % 5,
           .heads = 1 + random() % 40,
           .half = (1 + random() % 9) << random() % 5,
           .shared_tables = one_in(2),
           .dtype = storage_types[random() % 3]};
    c.table_dtype = storage_types[random() % 3];
    c.weight = one_in(4) ? std::nullopt : std::optional(storage_types[random() % 3]);
    c.options = {.eps = one_in(2) ? 1e-6f : 0.25f,
                 .weight_offset = c.weight && one_in(3) ? 1.0f : 0.0f};
    c.in_place = one_in(4);
    if (!c.in_place && one_in(3)) c.out_dtype = fp8;
    if (round % 3 > 0) {
      for (Layout* layout : {&c.x, &c.out}) *layout = random_layout(c.shape(), random);
      for (Layout* layout : {&c.cos, &c.sin}) *layout = random_layout(c.table_shape(), random);
    }
    run(c);
  }
}

TEST_CASE("rms_norm_split_rope matches fp64 on the code for sm_80") {
  run({.out_dtype = fp8},
      engine_as_sm_80("rms_norm_split_rope hidden=512 heads=4 dtype=bf16 out_dtype=fp8_e4m3"));
}

TEST_CASE("every 16-bit value converts rightly and fp8 saturates at 448") {
  REQUIRE_EQ(round_to(fp8, 1000), 448);
  for (const bool as_sm_80 : {false, true}) {
    for (const DType from : {DType::bf16, DType::fp16}) {
      for (const DType to : {fp8, DType::bf16, DType::fp16, DType::fp32})
        check_conversions(from, to, as_sm_80);
    }
  }
}

TEST_CASE("rms_norm_split_rope checks each pointer's alignment and gives the same bits") {
  for (const auto& [heads, half] : {std::pair{1U, 1U}, {7U, 3U}, {6U, 64U}, {28U, 64U}}) {
    for (const DType out_dtype : {DType::bf16, fp8}) {
      const Case base{.heads = heads, .half = half, .out_dtype = out_dtype};
      const auto aligned = run(base);
      for (const auto layout : {&Case::x, &Case::cos, &Case::sin, &Case::out, &Case::weights}) {
        Case c = base;
        (c.*layout).shift = 1;
        CHECK(run(c) == aligned);
      }
    }
  }
}

TEST_CASE("rms_norm_split_rope takes very wide rows") {
  for (const std::size_t heads : {128, 148, 512, 8192})
    run({.batch = 1, .length = 2, .heads = heads, .in_place = true});
}

TEST_CASE("rms_norm_split_rope takes any layout and any number of rows") {
  const auto contiguous = run({});
  const Layout token_major{{768, 64, 256, 1}}, odd_heads{{2048, 193, 64, 1}};
  CHECK(run({.cos = token_major, .sin = token_major}) == contiguous);
  CHECK(run({.sin = odd_heads}) == contiguous);
  CHECK(run({.x = {{3 * 1536, 1536, 1}}}) == contiguous);
  CHECK(run({.x = {{1536, 1, 3}}}) == contiguous);
  run({.cos = {{0, 0, 64, 1}}, .sin = {{0, 0, 64, 1}}});
  CHECK(run({.batch = 0}).empty());
  CHECK(run({.length = 0}).empty());
  run({.batch = 70000, .length = 1, .heads = 1, .half = 1, .shared_tables = true});
}

}  // namespace fusejit::test::rms_norm_split_rope_tests
