// The host's side of fused functions, against the stand-in driver. The pointers are made up.
#include "tests/ops/allocations.hpp"
#include "tests/ops/fake_tensors.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test::fused {
namespace {

struct Fixture {
  Scratch scratch;
  Engine engine{scratch.config()};
  int traces = 0;
  Fused scaled = fuse([this](const Expr& x, const Expr& weight, const Number& factor) {
    ++traces;
    return softmax(x * factor) * weight;
  });
};

}  // namespace

TEST_CASE_FIXTURE(Fixture,
                  "a fused function is traced and compiled once for all batches and floats") {
  scaled(engine, nullptr, {at(1, {3, 4096})}, {at(2, {3, 4096}), at(3, {4096})}, {0.5});
  scaled(engine, nullptr, {at(1, {2, 5, 4096})}, {at(2, {2, 5, 4096}), at(3, {4096})}, {0.25});
  CHECK_EQ(stand_in::last_launch().grid[0], 10);
  CHECK(stand_in::last_launch().dependent);
  stand_in::set_recording(false);
  const auto recorded = allocations();
  scaled(engine, nullptr, {at(1, {7, 4096})}, {at(2, {7, 4096}), at(3, {4096})}, {2});
  CHECK_EQ(allocations(), recorded);
  stand_in::set_recording(true);
  CHECK_EQ(traces, 1);
  CHECK_EQ(engine.counters().compiles, 1);
}

TEST_CASE_FIXTURE(Fixture, "a fused function refuses tensors that do not fit") {
  const Tensor out = at(1, {3, 64}), x = at(2, {3, 64}), weight = at(3, {64});
  CHECK_ERROR(scaled(engine, nullptr, {out}, {x}, {1}), invalid_argument, "takes 2 tensor(s)");
  CHECK_ERROR(scaled(engine, nullptr, {out, out}, {x, weight}, {1}), invalid_argument,
              "1 output(s)");
  CHECK_ERROR(scaled(engine, nullptr, {x}, {x, weight}, {1}), invalid_argument, "overlaps");
  CHECK_ERROR(scaled(engine, nullptr, {at(1, {1, 64})}, {x, weight}, {1}), invalid_argument,
              "output0 has shape [1, 64]");
  CHECK_ERROR(scaled(engine, nullptr, {at(1, {3, 32})}, {x, weight}, {1}), invalid_argument,
              "it must be [..., 64]");
  CHECK_ERROR(scaled(engine, nullptr, {out}, {x, at(3, {2, 64})}, {1}), invalid_argument,
              "leading dimensions");
  CHECK_ERROR(scaled(engine, nullptr, {out}, {x, at(3, {32})}, {1}), invalid_argument,
              "do not broadcast");
  const Tensor many = at(2, {9000, 64}), dy = at(4, {9000, 64});
  CHECK_ERROR(
      scaled.backward(engine, nullptr, {std::nullopt, at(5, {64})}, {dy}, {many, weight}, {1}),
      invalid_argument, "workspace");
  CHECK_EQ(stand_in::launches(), 0);
}

TEST_CASE_FIXTURE(
    Fixture,
    "a recorded fused function is packed by the command and then runs with compiling off") {
  Config config = scratch.config();
  config.record = scratch.write("kernels.json", "{\"version\": 1, // Mine.\n\"ops\": []}");
  const Tensor x = at(2, {900, 64}), weight = at(3, {64}), odd = at(2, {900, 64}, {65, 1});
  const auto train = [&](const Engine& its, const Tensor& input) {
    scaled(its, nullptr, {at(1, {900, 64})}, {input, weight}, {1});
    scaled.backward(its, nullptr, {at(4, {900, 64}), at(5, {64})}, {at(1, {900, 64})},
                    {input, weight}, {1}, {at(6, {}).data, 1 << 24});
  };
  train(Engine(config), x);
  CHECK_HAS(slurp(config.record), "\"version\": 2, // Mine.", "sum_exp");
  REQUIRE_EQ(run_cli(scratch, {"pack", "kernels.json", "-o", "kernels.fjb"}).code, 0);

  const Engine shipped(
      {.cache_dir = {}, .bundles = {scratch / "kernels.fjb"}, .compile = CompileMode::off});
  train(shipped, x);
  train(shipped, odd);
  CHECK_EQ(shipped.counters().bundle_hits, 5);
}

}  // namespace fusejit::test::fused
