// The host's side of rms_norm, against the stand-in driver. The pointers are made up.
#include <cmath>
#include <random>
#include <set>

#include "ops/core/rows.hpp"
#include "templates/fused/arguments.h"
#include "tests/ops/allocations.hpp"
#include "tests/ops/fake_tensors.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test {
namespace {

using stand_in::last_launch;

struct Fixture {
  void norm(const Tensor& out, const ConstTensor& x, const std::optional<ConstTensor>& weight = {},
            const RmsNormOptions& options = {}) const {
    rms_norm(engine, nullptr, out, x, weight, options);
  }

  Scratch scratch;
  Engine engine{scratch.config()};
};

std::multiset<std::int64_t> elements(const Tensor& tensor) {
  std::multiset all{static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(tensor.data) / 2)};
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    for (const std::int64_t start : std::exchange(all, {})) {
      for (std::int64_t i = 0; i < tensor.shape[dim]; ++i)
        all.insert(start + i * tensor.strides[dim]);
    }
  }
  return all;
}

}  // namespace

TEST_CASE_FIXTURE(Fixture, "rms_norm launches with the caller's pointers and merged rows") {
  norm(at(1, {2, 3, 5, 4096}), at(2, {2, 3, 5, 4096}), at(3, {4096}));
  CHECK(last_launch().grid == std::array{30U, 1U, 1U});
  CHECK(last_launch().dependent);
  for (std::size_t i = 0; i < 3; ++i)
    CHECK_EQ(last_launch().argument<void*>(i), at(i + 1, {}).data);
  CHECK_EQ(last_launch().argument<RowMap<2>>(3).rank, 1);

  norm(at(1, {2, 1, 3, 4, 128}), at(2, {2, 1, 3, 4, 128}, {4608, 7, 1536, 128, 1}));
  const auto map = last_launch().argument<RowMap<2>>(3);
  CHECK_EQ(map.rows, 24);
  CHECK_EQ(map.rank, 2);
  CHECK_EQ(map.axes[1].size, 6);
  CHECK_EQ(map.axes[1].stride[0], 512);
  CHECK_EQ(map.axes[1].stride[1], 1536);
}

TEST_CASE_FIXTURE(Fixture, "a warmed rms_norm compiles for no batch or stride or alignment") {
  for (const int width : {4096, 111, 12}) {
    REQUIRE(warm(engine, Manifest().add_op(formatted("rms_norm hidden={} dtype=bf16", width)),
                 {.archs = {"90"}})
                .failures.empty());
    for (const std::int64_t rows : {1, 2, 17, 70000, 1 << 24}) {
      for (const int shift : {0, 1, 4}) {
        norm(at(1, {rows, width}), at(2, {rows, width}, {width + shift, 1}), at(3, {width}));
        norm(at(1, {rows, width}, {1, rows}), at(2, {rows, width}), at(3, {width}, {}, shift));
      }
    }
  }
  CHECK_EQ(engine.counters().compiles, 6);
}

TEST_CASE_FIXTURE(Fixture, "the stride of a lone row does not decide alignment") {
  norm(at(1, {1, 64}), at(2, {1, 64}));
  norm(at(1, {1, 64}, {3, 1}), at(2, {1, 64}, {77, 1}));
  CHECK_EQ(engine.counters().compiles, 1);
  norm(at(1, {1, 64}), at(2, {1, 64}, {}, 1));
  CHECK_EQ(engine.counters().compiles, 2);
}

TEST_CASE_FIXTURE(Fixture, "a hot call allocates nothing") {
  const auto call = [&] { norm(at(1, {8, 64}), at(2, {8, 64}, {128, 1}), at(3, {64})); };
  call();
  stand_in::set_recording(false);
  const long before = allocations();
  for (int i = 0; i < 100; ++i) call();
  const long made = allocations() - before;
  stand_in::set_recording(true);
  CHECK_GT(before, 0);
  CHECK_EQ(made, 0);
  CHECK_EQ(engine.counters().memory_hits, 100);
}

TEST_CASE_FIXTURE(Fixture, "an empty tensor needs no kernel and no pointer") {
  norm({nullptr, DType::fp16, {0, 64}}, {nullptr, DType::fp16, {0, 64}}, at(3, {64}));
  norm({nullptr, DType::fp16, {4, 0}}, {nullptr, DType::fp16, {4, 0}},
       Tensor{nullptr, DType::fp16, {0}});
  CHECK_EQ(engine.counters().compiles, 0);
}

TEST_CASE_FIXTURE(Fixture, "rms_norm names the argument that is wrong") {
  const Tensor out = at(1, {4, 64}), x = at(2, {4, 64});
  CHECK_ERROR(norm(at(1, {4, 32}), x), invalid_argument, "rms_norm: out has shape [4, 32]",
              "[4, 64]");
  CHECK_ERROR(norm(with(out, DType::fp16), x), invalid_argument, "out is fp16", "bf16");
  CHECK_ERROR(norm(out, with(x, DType::int32)), invalid_argument, "x is int32",
              "fp32, fp16 or bf16");
  CHECK_ERROR(norm(out, x, at(3, {1, 64})), invalid_argument, "weight has shape [1, 64]", "[64]");
  CHECK_ERROR(norm(out, x, Tensor{nullptr, DType::bf16, {64}}), invalid_argument, "weight", "null");
  CHECK_ERROR(norm(out, at(2, {})), invalid_argument, "x has no dimensions");
  CHECK_ERROR(norm(out, at(2, {4, 64}, {1})), invalid_argument, "one stride per dimension");
  CHECK_ERROR(norm(out, at(2, {-4, 64})), invalid_argument, "[-4, 64]");
  CHECK_ERROR(norm(out, at(2, {4, 64}, {INT64_MAX, 1})), invalid_argument, "no tensor in memory");
  CHECK_ERROR(norm(out, with(at(2, {4, 64}, {}, 1), DType::fp32)), invalid_argument,
              "element size");
  CHECK_ERROR(norm(at(1, {1048577}), at(2, {1048577})), invalid_argument, "at most 1048576");
  CHECK_ERROR(norm(out, x, {}, {.eps = NAN}), invalid_argument, "eps");
  CHECK_ERROR(norm(out, x, {}, {.eps = -1}), invalid_argument, "eps is -1");
  CHECK_ERROR(norm(out, x, {}, {.weight_offset = 1}), invalid_argument, "without a weight");
  CHECK_ERROR(Dims(std::vector<std::int64_t>(9)), invalid_argument, "8 dimensions");
  CHECK_EQ(engine.counters().compiles, 0);
}

TEST_CASE_FIXTURE(Fixture, "rms_norm follows its tensors' device and refuses mixed ones") {
  norm(at(1, {4, 64}), at(2, {4, 64}), with(at(3, {64}), DType::bf16, 2));
  CHECK_EQ(last_launch().device, 2);
  CHECK_FALSE(last_launch().dependent);
  CHECK_ERROR(
      norm(with(at(1, {4, 64}), DType::bf16, 1), at(2, {4, 64}), with(at(3, {64}), DType::bf16, 0)),
      invalid_argument, "weight is on device 0, but out is on device 1");
}

TEST_CASE_FIXTURE(Fixture, "overlapping outputs are refused and interleaved ones are not") {
  const Dims shape{4, 64};
  CHECK_NOTHROW(norm(at(1, shape), at(1, shape, {64, 1})));
  CHECK_NOTHROW(norm(at(1, shape, {192, 1}, 64), at(1, shape, {192, 1})));
  CHECK_ERROR(norm(at(1, shape, {192, 1}, 63), at(1, shape, {192, 1})), invalid_argument,
              "out overlaps x");
  CHECK_ERROR(norm(at(1, shape, {}, 64), at(1, shape)), invalid_argument, "out overlaps x");
  CHECK_ERROR(norm(at(1, shape, {1, 4}), at(1, shape)), invalid_argument, "out overlaps x");
  CHECK_ERROR(norm(at(1, shape), at(2, shape), at(1, {64}, {}, 192)), invalid_argument,
              "out overlaps weight");
  CHECK_ERROR(norm(at(1, shape, {0, 1}), at(2, shape)), invalid_argument, "elements overlap");
}

TEST_CASE_FIXTURE(Fixture, "rms_norm_backward checks its gradients and its workspace") {
  const Tensor x = at(1, {5000, 64}), dy = at(2, {5000, 64}), dx = at(3, {5000, 64});
  const Workspace enough{at(6, {}).data, rms_norm_backward_workspace(x)};
  const auto backward = [&](const Tensor& into, const std::optional<Tensor>& dweight,
                            Workspace workspace) {
    rms_norm_backward(engine, nullptr, into, dweight, dy, x, at(4, {64}), workspace);
  };
  warm(engine, Manifest().add_op("rms_norm_backward hidden=64 dtype=bf16 weight_grad=true,false"),
       {.archs = {"90"}});
  backward(dy, std::nullopt, {});
  backward(at(3, {5000, 64}, {65, 1}), at(5, {64}), enough);
  backward(dx, at(5, {64}), enough);
  CHECK_EQ(engine.counters().compiles, 5);
  const FusedSum sum = last_launch().argument<FusedSums>(0).sums[0];
  CHECK_LE(sum.terms.rows * 64 * sizeof(float), enough.bytes);
  rms_norm_backward(engine, nullptr, at(3, {0, 64}), at(5, {64}), at(2, {0, 64}), at(1, {0, 64}),
                    at(4, {64}), {});
  CHECK_EQ(last_launch().argument<FusedSums>(0).sums[0].terms.rows, 0);
  for (const std::int64_t width : {64, 8192, 8200, 1 << 20}) {
    CHECK_LE(rms_norm_backward_workspace(at(1, {1 << 17, width})),
             std::max<std::size_t>(width, 8192) << 10);
  }

  CHECK_ERROR(backward(dx, at(5, {64}), {enough.data, enough.bytes - 1}), invalid_argument,
              "workspace", std::to_string(enough.bytes));
  CHECK_ERROR(backward(dx, at(5, {64}), {at(6, {}, {}, 1).data, enough.bytes}), invalid_argument,
              "aligned to 16");
  CHECK_ERROR(backward(dx, at(5, {64}), {dx.data, enough.bytes}), invalid_argument,
              "the workspace overlaps dx");
  CHECK_ERROR(backward(dx, at(4, {64}), enough), invalid_argument, "dweight overlaps weight");
  CHECK_ERROR(backward(dx, with(at(5, {64}), DType::fp32), enough), invalid_argument,
              "dweight is fp32");
  CHECK_ERROR(backward(at(3, {64}), std::nullopt, {}), invalid_argument, "dx has shape [64]");
  CHECK_ERROR(rms_norm_backward(engine, nullptr, dx, at(5, {64}), dy, x, std::nullopt, enough),
              invalid_argument, "dweight is given, but weight is not");
  CHECK_ERROR(rms_norm_backward_workspace(at(1, {-1, 64})), invalid_argument, "[-1, 64]");
}

TEST_CASE_FIXTURE(Fixture, "no accepted layout lets a write land on another element") {
  std::mt19937 random(3);
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  int accepted = 0;
  for (int round = 0; round < 20000; ++round) {
    const Dims shape{between(1, 3), between(1, 3), 2};
    const auto strides = [&] { return Dims{between(-12, 12), between(-6, 6), between(-2, 2)}; };
    const Tensor x = at(1, shape, strides());
    const Tensor out = at(1, shape, round % 2 == 0 ? x.strides : strides(), between(1, 12));
    if (unmet([&] { norm(out, x); }, ErrorKind::invalid_argument, {"overlap"}).empty()) continue;
    ++accepted;
    const auto written = elements(out), read = elements(x);
    for (const std::int64_t element : written)
      REQUIRE_EQ(written.count(element) + read.count(element), 1);
  }
  CHECK_GT(accepted, 2000);
}

}  // namespace fusejit::test
