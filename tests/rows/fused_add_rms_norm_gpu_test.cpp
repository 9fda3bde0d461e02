#include <algorithm>
#include <cmath>

#include "tests/gpu/harness.hpp"

namespace fusejit::test::fused_add_rms_norm_tests {
namespace {

struct Case {
  Dims shape;
  DType dtype = DType::bf16;
  DType residual_dtype = dtype;
  std::optional<DType> weight = dtype;
  FusedAddRmsNormOptions options = {};
  Layout x = {}, residual = {}, out = {}, residual_out = {}, weights = {};
  bool in_place = false;
  std::vector<double> values = {};  ///< Of x and of the residual. Random if empty.
};

/// Returns the norm, having checked the guards and, unless the case has its own values, both
/// outputs.
std::vector<double> run(const Case& c, const Engine& with = engine()) {
  const auto width = static_cast<std::size_t>(c.shape.back());
  INFO("width ", width, ", ", std::string(name_of(c.dtype)));
  Array x(c.dtype, c.shape, c.x), residual(c.residual_dtype, c.shape, c.residual);
  Array weight(c.weight.value_or(c.dtype), {width}, c.weights);
  const Array own_out(c.dtype, c.shape, c.out), own_sum(c.residual_dtype, c.shape, c.residual_out);
  const Array &out = c.in_place ? x : own_out, &sum = c.in_place ? residual : own_sum;
  const auto fill = [&](Array& array, unsigned seed) {
    return array.fill(c.values.empty() ? random_values(array.size(), seed) : c.values).values();
  };
  std::vector<double> exact = fill(x, 1);
  const std::vector<double> addends = fill(residual, 3);
  const auto weights =
      c.weight ? weight.fill(random_values(width, 2)).values() : std::vector<double>();

  fused_add_rms_norm(with, nullptr, out.tensor(), sum.tensor(), x.tensor(), residual.tensor(),
                     weight.tensor_if(c.weight.has_value()), c.options);
  auto result = out.values();
  CHECK(out.guards_intact());
  CHECK(sum.guards_intact());
  if (!c.values.empty()) return result;

  std::vector<double> stored(exact.size());
  for (std::size_t i = 0; i < exact.size(); ++i) {
    exact[i] = round_to(DType::fp32, exact[i] + c.options.alpha * addends[i]);
    stored[i] = round_to(c.residual_dtype, exact[i]);
  }
  CHECK(sum.values() == stored);
  const RmsNormOptions norm{c.options.eps, c.options.weight_offset, c.options.round_before_weight};
  CHECK_LE(
      rms_norm_error(result, c.options.round_sum ? stored : exact, weights, width, c.dtype, norm),
      1.0);
  return result;
}

}  // namespace

TEST_CASE("fused_add_rms_norm matches fp64 on random types and options and layouts") {
  std::mt19937 random(21);
  const auto one_in = [&](unsigned n) { return random() % n == 0; };
  for (int round = 0; round < 60; ++round) {
    CAPTURE(round);
    Case c{.shape = random_shape(random), .dtype = storage_types[random() % 3]};
    if (one_in(3)) c.residual_dtype = DType::fp32;
    c.weight = one_in(4) ? std::nullopt : std::optional(storage_types[random() % 3]);
    c.options = {.eps = one_in(2) ? 1e-6f : 0.25f,
                 .alpha = one_in(2) ? 1.0f : -0.3f,
                 .weight_offset = c.weight && one_in(3) ? 1.0f : 0.0f,
                 .round_before_weight = c.weight && one_in(3),
                 .round_sum = one_in(3)};
    for (Layout* layout : {&c.x, &c.residual, &c.out, &c.residual_out}) {
      if (round % 3 > 0) *layout = random_layout(c.shape, random);
    }
    c.in_place = one_in(3);
    run(c);
  }
  CHECK(run({.shape = {5, 768}}) != run({.shape = {5, 768}, .options = {.round_sum = true}}));
}

TEST_CASE("fused_add_rms_norm matches fp64 on the code for sm_80") {
  run({.shape = {5, 4096}}, engine_as_sm_80("fused_add_rms_norm hidden=4096 dtype=bf16"));
}

TEST_CASE("fused_add_rms_norm checks each pointer's alignment and gives the same bits") {
  for (const int width : {1, 7, 111, 768, 3584, 4097}) {
    const auto aligned = run({.shape = {37, width}});
    for (const auto layout :
         {&Case::x, &Case::residual, &Case::out, &Case::residual_out, &Case::weights}) {
      Case c{.shape = {37, width}};
      (c.*layout).shift = 1;
      CHECK(run(c) == aligned);
    }
  }
}

TEST_CASE("fused_add_rms_norm takes very wide rows in place") {
  for (const int width : {16384, 18944, 65536, 1 << 20}) {
    CHECK(run({.shape = {2, width}, .in_place = true}) ==
          run({.shape = {2, width}, .x = {.shift = 1}}));
  }
}

TEST_CASE("fused_add_rms_norm takes any layout and any number of rows") {
  const auto contiguous = run({.shape = {6, 4, 128}});
  CHECK(run({.shape = {24, 128}, .x = {{1, 24}}}) == contiguous);
  CHECK(run({.shape = {6, 4, 128}, .residual = {{1536, 128, 1}}, .in_place = true}) == contiguous);
  run({.shape = {6, 4, 128}, .residual = {{0, 128, 1}}});
  CHECK(run({.shape = {0, 128}}).empty());
  CHECK(run({.shape = {3, 0}}).empty());
  run({.shape = {70000, 128}});
}

TEST_CASE("fused_add_rms_norm normalises a sum that fp16 cannot hold") {
  std::vector<double> values;
  for (const double value : {300.0, 60000.0, 0.0, 1.0, -2.0}) values.insert(values.end(), 8, value);
  values[3 * 8 + 5] = NAN;
  const auto out =
      run({.shape = {5, 8}, .dtype = DType::fp16, .weight = std::nullopt, .values = values});
  for (std::size_t i = 0; i < out.size(); ++i) {
    constexpr std::array expected{1.0, 1.0, 0.0, 0.0, -1.0};
    CHECK((i / 8 == 3 ? std::isnan(out[i]) : out[i] == expected[i / 8]));
  }
}

}  // namespace fusejit::test::fused_add_rms_norm_tests
