#include "tests/gpu/arrays.hpp"

namespace fusejit::test {
namespace {

using enum Activation;

Bounded activated(Activation activation, Bounded sum) {
  const double x = sum.value;
  const double inner = std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
  const std::array values{x,
                          x / (1 + std::exp(-x)),
                          x * std::erfc(-x / std::sqrt(2.0)) / 2,
                          x / (1 + std::exp(-2 * inner)),
                          std::max(x, 0.0),
                          std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)))};
  const double value = values.at(static_cast<std::size_t>(activation));
  return {value, sum.terms + (activation == none ? 0 : 2 * std::abs(value))};
}

struct Product {
  Dims leading;
  std::int64_t outputs, inputs;
  DType dtype = DType::bf16;
  Activation activation = none;
  bool bias = true, residual = true;
  unsigned seed = 0;  ///< Of the layouts.

  Dims with_last(std::int64_t size) const {
    Dims shape = leading;
    shape.push_back(size);
    return shape;
  }

  void run(const Engine& with = engine(), bool by_column = false) const {
    INFO(formatted("{} x {} in {}, seed {}", outputs, inputs, name_of(dtype), seed));
    Arrays arrays(seed);
    LinearInputs given{arrays.input("x", dtype, with_last(inputs)),
                       arrays.input("weight", dtype, {outputs, inputs})};
    if (bias) given.bias = arrays.input("bias", dtype, {outputs});
    if (residual) given.residual = arrays.input("residual", dtype, with_last(outputs));
    const Tensor out = arrays.output("out", dtype, with_last(outputs));
    const Values x = arrays["x"], weight = arrays["weight"];
    const Values added = residual ? arrays["residual"] : Values(arrays["out"].size());
    const Values offsets = bias ? arrays["bias"] : Values(static_cast<std::size_t>(outputs));
    const std::size_t n = offsets.size(), rows = added.size() / std::max<std::size_t>(n, 1);
    const auto k = static_cast<std::size_t>(inputs);
    if (by_column) {
      given.x.strides = {1, rows};
      given.weight.strides = {1, n};
    }
    linear(with, nullptr, out, given, arrays.workspace(linear_workspace(out, given, {activation})),
           {activation});

    Exact exact;
    for (std::size_t i = 0; i < added.size(); ++i) {
      Bounded sum = offsets[i % n];
      for (std::size_t j = 0; j < k; ++j) {
        sum += by_column ? x[i / n + j * rows] * weight[i % n + j * n]
                         : x[i / n * k + j] * weight[i % n * k + j];
      }
      exact.push_back(activated(activation, sum) + added[i]);
    }
    check(arrays, "out", exact);
  }
};

}  // namespace

TEST_CASE("linear matches fp64 with each of its kernels") {
  for (const DType dtype : storage_types) {
    for (const std::int64_t rows : {1, 4, 5, 8, 9, 16}) {
      Product{{rows}, 37, 4104, dtype}.run();
      Product{{rows}, 5003, 40, dtype}.run();
      Product{{rows}, 9001, 8, dtype}.run();
      Product{{rows}, 19, 1111, dtype}.run();
    }
  }
}

TEST_CASE("up to 16 rows the bits of a 16-bit row depend on neither the other rows nor the width") {
  Arrays arrays(0);
  const Tensor x = arrays.input("x", DType::bf16, {16, 1024});
  const Tensor weight = arrays.input("weight", DType::bf16, {5000, 1024});
  const auto start = [&](std::int64_t rows, std::int64_t outputs) {
    linear(engine(), nullptr, arrays.output("out", DType::bf16, {rows, outputs}),
           {{x.data, x.dtype, {rows, 1024}}, {weight.data, weight.dtype, {outputs, 1024}}});
    Values out = arrays["out"];
    out.resize(1000);
    return out;
  };
  const Values alone = start(1, 1000);
  CHECK(start(16, 1000) == alone);
  CHECK(start(8, 5000) == alone);
  CHECK(start(9, 5000) == alone);
}

TEST_CASE("linear matches fp64 on random shapes and layouts") {
  std::mt19937 random(7);
  const auto pick = [&](std::vector<std::int64_t> sizes) { return sizes[random() % sizes.size()]; };
  for (unsigned seed = 1; seed <= 120; ++seed) {
    const std::array leading{Dims{}, Dims{pick({1, 7, 16, 17, 100})}, Dims{2, pick({3, 8, 9})},
                             Dims{2, 1, 3, pick({2, 5})}};
    Product{leading[random() % 4],       pick({1, 7, 64, 111}),
            pick({1, 7, 8, 111, 768}),   storage_types[seed % 3],
            seed % 6 == 0 ? silu : none, random() % 2 == 0,
            random() % 2 == 0,           seed}
        .run();
  }
}

TEST_CASE("linear applies each activation to few rows and to many") {
  for (const Activation activation : {silu, gelu, gelu_tanh, relu, softplus}) {
    for (const DType dtype : {DType::fp16, DType::fp32}) {
      for (const std::int64_t rows : {3, 70}) Product{{rows}, 100, 24, dtype, activation}.run();
    }
  }
}

TEST_CASE("cuBLASLt takes many rows by row or by column and rounds once") {
  const Engine fresh({.cache_size = 0, .nvrtc = engine().config().nvrtc});
  for (const DType dtype : storage_types) {
    for (const bool by_column : {false, true}) {
      Product{{17}, 8, 4096, dtype}.run(fresh, by_column);
      Product{{300}, 264, 64, dtype}.run(fresh, by_column);
      Product{{24}, 8, 16384, dtype}.run(fresh, by_column);
      Product{{512}, 256, 8, dtype}.run(fresh, by_column);
      Product{{32}, 64, 1024, dtype, none, true, false}.run(fresh, by_column);
      Product{{40}, 72, 1000, dtype, none, false, true}.run(fresh, by_column);
      Product{{33}, 111, 77, dtype}.run(fresh, by_column);
      Product{{17}, 11, 7777, dtype, none, false, false}.run(fresh, by_column);
      Product{{64}, 1, 1, dtype, none, false, false}.run(fresh, by_column);
    }
  }
  CHECK_EQ(fresh.counters().compiles, 2);  // The kernels that finish in fp16 and in bf16.
}

TEST_CASE("without cuBLASLt linear goes by tiles of rows and warns once") {
  const Engine alone(
      {.cache_size = 0, .nvrtc = engine().config().nvrtc, .cublaslt = "/dev/null/absent.so"});
  const std::string log = stderr_of([&] {
    Product{{100}, 40, 264}.run(alone);
    Product{{3, 11}, 40, 264, DType::fp32, silu}.run(alone);
  });
  CHECK_HAS(log, "without cuBLASLt", "FUSEJIT_CUBLASLT");
  CHECK_EQ(std::ranges::count(log, '\n'), 1);
}

TEST_CASE("linear takes empty tensors and very many rows or outputs") {
  for (const std::int64_t rows : {0, 3, 40}) {
    Product{{rows}, 8, 0, DType::bf16, silu}.run();
    Product{{rows}, 0, 8}.run();
  }
  Product{{1}, 1 << 20, 8}.run();
  Product{{70000}, 3, 8, DType::bf16, silu}.run();
  Product{{1}, 2, 1 << 20}.run();
}

TEST_CASE("linear keeps a NaN in its row and works in place on the residual") {
  for (const std::int64_t rows : {2, 12, 40}) {
    Array x(DType::bf16, {rows, 40}), weight(DType::bf16, {24, 40}), out(DType::bf16, {rows, 24});
    Values ones(x.size(), 1.0);
    ones.back() = NAN;
    const LinearInputs inputs{x.fill(ones).tensor(), weight.fill(Values(weight.size(), 2)).tensor(),
                              std::nullopt, out.fill(Values(out.size(), 3)).tensor()};
    Arrays room(0);
    linear(engine(), nullptr, out.tensor(), inputs,
           room.workspace(linear_workspace(out.tensor(), inputs)));
    const Values y = out.values();
    CHECK(std::all_of(y.begin(), y.end() - 24, [](double value) { return value == 83; }));
    CHECK(std::all_of(y.end() - 24, y.end(), [](double value) { return std::isnan(value); }));
  }
}

TEST_CASE("linear matches fp64 on the code for sm_80") {
  const Engine older = engine_as_sm_80("linear dtype=bf16");
  Product{{3}, 7001, 72}.run(older);
  Product{{16}, 37, 4104}.run(older);
}

}  // namespace fusejit::test
