#include <algorithm>
#include <cmath>
#include <random>

#include "tests/gpu/harness.hpp"

namespace fusejit::test::rms_norm_tests {
namespace {

struct Case {
  Dims shape;
  DType dtype = DType::bf16;
  std::optional<DType> weight = dtype;
  RmsNormOptions options = {};
  Layout x = {}, out = {}, weights = {};
  bool in_place = false;
  std::vector<double> values = {};  ///< Of x. Random if empty.
};

/// Runs a case, and checks its guards and, unless it has its own values, its accuracy.
std::vector<double> run(const Case& c, const Engine& with = engine()) {
  const auto width = static_cast<std::size_t>(c.shape.back());
  INFO("width ", width, ", ", std::string(name_of(c.dtype)));
  Array x(c.dtype, c.shape, c.x);
  const Array separate(c.dtype, c.shape, c.out);
  const Array& out = c.in_place ? x : separate;
  Array weight(c.weight.value_or(c.dtype), {width}, c.weights);
  const auto inputs = x.fill(c.values.empty() ? random_values(x.size(), 1) : c.values).values();
  const auto weights =
      c.weight ? weight.fill(random_values(width, 2)).values() : std::vector<double>();

  rms_norm(with, nullptr, out.tensor(), x.tensor(), weight.tensor_if(c.weight.has_value()),
           c.options);
  auto result = out.values();
  CHECK(out.guards_intact());
  if (c.values.empty())
    CHECK_LE(rms_norm_error(result, inputs, weights, width, c.dtype, c.options), 1.0);
  return result;
}

/// For tensors too large to mirror on the host: checks some rows of bf16 x with a row stride.
void check_far_rows(std::int64_t rows, std::int64_t stride,
                    const std::vector<std::int64_t>& checked) {
  constexpr std::size_t width = 4096;
  const auto bytes = static_cast<std::size_t>(2 * (rows - 1) * stride) + 2 * width;
  const DeviceMemory x(bytes), out(bytes + 2);
  CUDA(cudaMemset(x.as(), 0x3c, bytes));
  for (const std::int64_t row : checked) {
    upload(x.as<short>() + row * stride, DType::bf16,
           random_values(width, static_cast<unsigned>(row)));
  }
  for (const int shift : {0, 1}) {
    short* target = out.as<short>() + shift;
    rms_norm(engine(), nullptr, {target, DType::bf16, {rows, width}, {stride, 1}},
             {x.as(), DType::bf16, {rows, width}, {stride, 1}}, std::nullopt);
    for (const std::int64_t row : checked) {
      CHECK_LE(rms_norm_error(download(target + row * stride, DType::bf16, width),
                              download(x.as<short>() + row * stride, DType::bf16, width), {}, width,
                              DType::bf16, {}),
               1.0);
    }
  }
}

}  // namespace

TEST_CASE("rms_norm matches fp64 for every type and option") {
  for (const DType dtype : storage_types) {
    run({.shape = {5, 1024}, .dtype = dtype, .weight = std::nullopt});
    for (const DType weight : storage_types)
      run({.shape = {5, 1024}, .dtype = dtype, .weight = weight});
    run({.shape = {5, 2048}, .dtype = dtype, .options = {.eps = 0.25f, .weight_offset = 1}});
    run({.shape = {5, 2048}, .dtype = dtype, .options = {.round_before_weight = true}});
    run({.shape = {2048}, .dtype = dtype, .options = {.eps = 0}, .in_place = true});
  }
  CHECK(run({.shape = {5, 2048}}) !=
        run({.shape = {5, 2048}, .options = {.round_before_weight = true}}));
}

TEST_CASE("rms_norm matches fp64 on random shapes and layouts") {
  std::mt19937 random(7);
  const auto below = [&](int n) { return static_cast<int>(random() % static_cast<unsigned>(n)); };
  for (int round = 0; round < 80; ++round) {
    CAPTURE(round);
    Case c{.shape = random_shape(random), .dtype = storage_types[random() % 3]};
    c.x = random_layout(c.shape, random);
    c.out = random_layout(c.shape, random);
    c.weight = below(4) == 0 ? std::nullopt : std::optional(storage_types[random() % 3]);
    c.options = {.weight_offset = c.weight && below(3) == 0 ? 1.0f : 0.0f,
                 .round_before_weight = c.weight && below(3) == 0};
    c.in_place = below(4) == 0;
    run(c);
  }
}

TEST_CASE("rms_norm matches fp64 on the code for sm_80") {
  run({.shape = {5, 4096}}, engine_as_sm_80("rms_norm hidden=4096 dtype=bf16"));
}

TEST_CASE("rms_norm reaches offsets beyond 2^31" * doctest::test_suite("large")) {
  check_far_rows(524289, 4096, {0, 262144, 524287, 524288});
  check_far_rows(3, (1 << 30) + 8, {0, 1, 2});
}

TEST_CASE("rms_norm checks alignment on every call and gives the same bits") {
  for (const DType dtype : storage_types) {
    for (const int width : {1, 7, 111, 768, 3584, 4097, 4098, 4100}) {
      const auto aligned = run({.shape = {37, width}, .dtype = dtype});
      CHECK(run({.shape = {37, width}, .dtype = dtype, .x = {.shift = 1}}) == aligned);
      CHECK(run({.shape = {37, width}, .dtype = dtype, .out = {.shift = 1}}) == aligned);
      CHECK(run({.shape = {37, width}, .dtype = dtype, .weights = {.shift = 1}}) == aligned);
      CHECK(run({.shape = {37, width}, .dtype = dtype, .x = {{width + 1, 1}}}) == aligned);
      CHECK(std::ranges::equal(run({.shape = {1, width}, .dtype = dtype}),
                               std::span(aligned).first(static_cast<std::size_t>(width))));
    }
  }
}

TEST_CASE("rms_norm takes very wide rows") {
  for (const DType dtype : {DType::bf16, DType::fp32}) {
    for (const int width : {11008, 16384, 18944, 32768, 40008, 65536, 99999, 1 << 20}) {
      CHECK(run({.shape = {2, width}, .dtype = dtype}) ==
            run({.shape = {2, width}, .dtype = dtype, .x = {.shift = 1}, .in_place = true}));
    }
  }
}

TEST_CASE("rms_norm takes transposed sliced and broadcast inputs") {
  const auto contiguous = run({.shape = {6, 4, 128}});
  CHECK(run({.shape = {24, 128}, .x = {{1, 24}}}) == contiguous);
  CHECK(run({.shape = {24, 128}, .out = {{1, 24}}, .weights = {{3}}}) == contiguous);
  CHECK(run({.shape = {6, 4, 128}, .x = {{3 * 512, 128, 1}}}) == contiguous);
  CHECK(run({.shape = {6, 4, 128}, .x = {{3 * 512, 128, 1}}, .in_place = true}) == contiguous);
  CHECK(run({.shape = {6, 4, 128}, .x = {{128, 768, 1}}}) == contiguous);
  run({.shape = {6, 4, 128}, .x = {{0, 128, 1}}});
  run({.shape = {6, 128}, .x = {{0, 0}}, .weights = {{0}}});
  run({.shape = {2, 2, 2, 2, 2, 2, 2, 8}, .x = {{8, 16, 32, 64, 128, 256, 512, 1}}});
}

TEST_CASE("rms_norm writes nothing for an empty tensor") {
  CHECK(run({.shape = {0, 128}}).empty());
  CHECK(run({.shape = {3, 0, 128}}).empty());
  CHECK(run({.shape = {3, 0}}).empty());
}

TEST_CASE("rms_norm takes more rows than a grid's y extent") {
  run({.shape = {70000, 8}});
  run({.shape = {70000, 2, 8}, .x = {{32, 8, 1}}});
}

TEST_CASE("rms_norm neither overflows fp16 nor spreads a NaN") {
  for (const std::size_t width : {8, 4096}) {
    std::vector<double> x;
    for (const double value : {300.0, 60000.0, 0.0, 1.0, -2.0}) x.insert(x.end(), width, value);
    x[3 * width + 5] = NAN;
    const auto out =
        run({.shape = {5, width}, .dtype = DType::fp16, .weight = std::nullopt, .values = x});
    const auto row = [&](std::size_t index) {
      return std::span(out).subspan(index * width, width);
    };
    CHECK_EQ(std::ranges::count(row(0), 1.0), width);
    CHECK_EQ(std::ranges::count(row(1), 1.0), width);
    CHECK_EQ(std::ranges::count(row(2), 0.0), width);
    CHECK(std::ranges::all_of(row(3), [](double value) { return std::isnan(value); }));
    CHECK_EQ(std::ranges::count(row(4), -1.0), width);
  }
}

}  // namespace fusejit::test::rms_norm_tests
