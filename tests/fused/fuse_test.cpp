// The host's side of fused functions, against the stand-in driver. The pointers are made up.
#include "tests/ops/allocations.hpp"
#include "tests/ops/fake_tensors.hpp"
#include "tests/servers.hpp"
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

TEST_CASE_FIXTURE(Fixture, "an output may be an input only if no thread reads another's columns") {
  const Tensor x = at(1, {3, 4096}), weight = at(2, {4096});
  scaled(engine, nullptr, {x}, {x, weight}, {1});
  CHECK_EQ(stand_in::last_launch().grid[0], 3);
  const auto rolled = [](const Expr& x) {
    return fusion::cat({slice(x, 8, 4096), slice(x, 0, 8)});
  };
  const auto less_first = [](const Expr& x) { return x - slice(x, 0, 1); };
  for (const Fused& each : {fuse(rolled), fuse(less_first)})
    CHECK_ERROR(each(engine, nullptr, {x}, {x}), invalid_argument, "output0 overlaps input0");
}

TEST_CASE_FIXTURE(Fixture, "a function with products takes weights and a few rows") {
  const Fused gated = fuse([](const Expr& x, const Weight& gate, const Weight& up) {
    const Expr h = rms_norm(x, 1e-6f);
    return silu(linear(h, gate)) * linear(h, up);
  });
  const Tensor gate = at(3, {96, 64}), up = at(4, {96, 64});
  const auto call = [&](std::int64_t rows, const Tensor& weight) {
    const Tensor out = at(1, {rows, 96}), x = at(2, {rows, 64});
    const int before = stand_in::launches();
    gated(engine, nullptr, {out}, {x, gate, weight}, {},
          {at(5, {}).data, gated.workspace({out}, {x, gate, weight})});
    return stand_in::launches() - before;
  };
  CHECK_EQ(call(1, up), 1);
  CHECK_EQ(call(8, up), 2);  // The norm then has a launch of its own, of the same kernel.
  CHECK_EQ(engine.counters().compiles, 1);
  CHECK_ERROR(call(17, up), invalid_argument, "at most 16 rows, not 17");
  CHECK_ERROR(call(1, at(4, {64, 96})), invalid_argument, "its weight's rows are bf16 of width 96");
  const Tensor turned{up.data, up.dtype, up.shape, {1, 96}}, x = at(2, {1, 64});
  CHECK_ERROR(call(1, turned), invalid_argument, "tensor 2 is no contiguous matrix");
  CHECK_ERROR(gated.backward_graph({x, {}, {}}, {at(1, {1, 96})}, {x, gate, up}), invalid_argument,
              "no backward pass");
}

TEST_CASE_FIXTURE(Fixture, "a fused function refuses tensors that do not fit") {
  const int launches = stand_in::launches();
  const Tensor out = at(1, {3, 64}), x = at(2, {3, 64}), weight = at(3, {64});
  CHECK_ERROR(scaled(engine, nullptr, {out}, {x}, {1}), invalid_argument, "takes 2 tensor(s)");
  CHECK_ERROR(scaled(engine, nullptr, {out, out}, {x, weight}, {1}), invalid_argument,
              "1 output(s)");
  CHECK_ERROR(scaled(engine, nullptr, {at(2, {3, 64}, {}, 8)}, {x, weight}, {1}), invalid_argument,
              "overlaps");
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
  CHECK_EQ(stand_in::launches(), launches);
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

TEST_CASE_FIXTURE(Fixture, "a fused function comes from the remote, or else says how to add it") {
  const RedisServer server;
  const auto call = [&](const Engine& its, std::int64_t width) {
    scaled(its, nullptr, {at(1, {3, width})}, {at(2, {3, width}), at(3, {width})}, {1});
  };
  call(Engine(server.config(scratch.config())), 64);

  const Scratch elsewhere;
  Config config = server.config(elsewhere.config());
  config.compile = CompileMode::off;
  const Engine second(config);
  call(second, 64);
  CHECK_EQ(second.counters().remote_hits, 1);
  CHECK_ERROR(call(second, 128), not_cached, "FUSEJIT_RECORD=recorded.json");
  CHECK_EQ(second.counters().compiles, 0);
}

TEST_CASE_FIXTURE(Fixture, "the cache shows a fused function's graph and source") {
  scaled(engine, nullptr, {at(1, {3, 64})}, {at(2, {3, 64}), at(3, {64})}, {1});
  const std::string id = scratch.files("cache", ".fjk").at(0).parent_path().filename();
  CHECK_HAS(run_cli(scratch, {"cache", "ls"}).out, "fused_", id.substr(0, 8));
  CHECK_HAS(run_cli(scratch, {"cache", "show", id}).out, "fused_", "row_threads");
  CHECK_HAS(run_cli(scratch, {"cache", "show", id, "--source"}).out, "// v0 = ", "= sum_exp ",
            scaled.source("sm_90", {at(2, {3, 64}), at(3, {64})}, {1}));
}

TEST_CASE_FIXTURE(Fixture, "a fused backward pass compiles no more for other batches and lengths") {
  const auto train = [&](const Dims& shape) {
    scaled.backward(engine, nullptr, {at(4, shape), at(5, {512})}, {at(1, shape)},
                    {at(2, shape), at(3, {512})}, {1}, {at(6, {}).data, 1 << 24});
  };
  train({1, 512});
  for (const Dims& shape : {Dims{2, 512}, {9000, 512}, {0, 512}, {3, 70000, 512}, {1, 1, 512}})
    train(shape);
  // One kernel for the rows, and one that adds their partial sums.
  CHECK_EQ(engine.counters().compiles, 2);
  CHECK_EQ(traces, 1);
}

TEST_CASE_FIXTURE(Fixture, "a fused function launches nothing for no rows") {
  const int launches = stand_in::launches();
  scaled(engine, nullptr, {at(1, {0, 64})}, {at(2, {0, 64}), at(3, {64})}, {1});
  CHECK_EQ(stand_in::launches(), launches);
}

TEST_CASE_FIXTURE(Fixture, "a fused function's inputs may overlap, and what it writes may not") {
  const Tensor x = at(2, {3, 64}), dy = at(1, {3, 64}), weight = at(3, {64});
  CHECK_NOTHROW(scaled(engine, nullptr, {dy}, {at(2, {3, 64}, {8, 1}), at(2, {64})}, {1}));
  CHECK_ERROR(scaled(engine, nullptr, {at(2, {3, 64}, {}, 191)}, {x, weight}, {1}),
              invalid_argument, "overlaps");
  CHECK_ERROR(scaled(engine, nullptr, {at(1, {3, 64}, {8, 1})}, {x, weight}, {1}), invalid_argument,
              "overlap");
  CHECK_ERROR(scaled.backward(engine, nullptr, {at(4, {3, 64}), at(4, {64})}, {dy}, {x, weight},
                              {1}, {at(6, {}).data, 1 << 24}),
              invalid_argument, "overlaps");
}

}  // namespace fusejit::test::fused
