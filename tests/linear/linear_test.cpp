// The host's side of linear and linear_allreduce, against the stand-in driver.
#include "ops/linear/product.hpp"
#include "tests/linear/ranks.hpp"
#include "tests/ops/fake_tensors.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test::linear_tests {
namespace {

constexpr auto none = std::nullopt;

struct Products {
  Config config() const {
    Config made = scratch.config();
    made.cublaslt = made.nccl = scratch / "absent.so";
    return made;
  }

  Scratch scratch;
  Engine engine{config()};
  const Workspace room{at(30, {}).data, std::size_t{1} << 39};
};

CommunicatorOptions on(int device) { return {.device = device, .dtypes = {DType::bf16}}; }

}  // namespace

TEST_CASE_FIXTURE(Products, "what one product records serves every shape and alignment") {
  Config settings = config();
  settings.record = scratch / "used.json";
  linear(Engine(settings), nullptr, at(1, {1, 8}), {at(2, {1, 8}), at(3, {8, 8})});
  REQUIRE(warm(engine, Manifest::from_file(settings.record), {.archs = {"90"}}).failures.empty());

  settings = config();
  settings.compile = CompileMode::off;
  const Engine frozen(settings);
  const std::string log = stderr_of([&] {
    for (std::int64_t rows = 1; rows <= 40; ++rows) {
      for (const std::int64_t outputs : {1, 512, 152064}) {
        for (const std::int64_t inputs : {7, 4096}) {
          CHECK_NOTHROW(linear(frozen, nullptr, at(1, {rows, outputs}),
                               {at(2, {rows, inputs}), at(3, {outputs, inputs})}, room));
        }
      }
    }
  });
  CHECK_HAS(log, "without cuBLASLt", "absent.so");
  CHECK_EQ(std::ranges::count(log, '\n'), 1);
}

TEST_CASE("a tensor is a matrix if its rows are evenly spaced and one direction is contiguous") {
  const auto described = [](const Dims& shape, const Dims& strides) -> std::string {
    const auto matrix = Matrix::of(at(1, shape, strides));
    if (!matrix) return "none";
    return formatted("{}x{} by {} {}", matrix->rows, matrix->columns,
                     matrix->by_row ? "row" : "column", matrix->spacing);
  };
  CHECK_EQ(described({2, 3, 8}, {}), "6x8 by row 8");
  CHECK_EQ(described({2, 1, 3, 8}, {30, 999, 10, 1}), "6x8 by row 10");
  CHECK_EQ(described({6, 8}, {1, 7}), "6x8 by column 7");
  CHECK_EQ(described({6, 1}, {3, 0}), "6x1 by row 3");
  CHECK_EQ(described({2, 3, 8}, {32, 8, 1}), "none");
  CHECK_EQ(described({6, 8}, {0, 1}), "none");
  CHECK_EQ(described({6, 8}, {-8, 1}), "none");
  CHECK_EQ(described({6, 8}, {16, 2}), "none");
}

TEST_CASE("linear needs room for fp32 sums only where cuBLASLt cannot finish") {
  const auto bytes = [](std::int64_t rows, Activation activation, const Dims& residual_strides) {
    return linear_workspace(
        at(1, {rows, 8}),
        {at(2, {rows, 8}), at(3, {8, 8}), none, at(4, {rows, 8}, residual_strides)}, {activation});
  };
  CHECK_EQ(bytes(16, Activation::silu, {}), 0);
  CHECK_EQ(bytes(17, Activation::none, {}), 32 << 20);
  CHECK_EQ(bytes(17, Activation::gelu, {}), (32 << 20) + 17 * 8 * 4);
  CHECK_EQ(bytes(17, Activation::none, {9, 1}), (32 << 20) + 17 * 8 * 4);
  CHECK_EQ(bytes(17, Activation::none, {0, 1}), (32 << 20) + 17 * 8 * 4);
}

TEST_CASE("cuBLASLt is given no 16-bit product that it would round before it adds") {
  const Tensor x = at(1, {17, 8}), weight = at(2, {8, 8}), out = at(3, {17, 8});
  const auto is_whole = [](const Tensor& into, const LinearInputs& inputs) {
    return linear_workspace(into, inputs) == Cublas::workspace_bytes;
  };
  CHECK(is_whole(out, {x, weight, at(4, {8}), at(5, {17, 8})}));
  CHECK_FALSE(is_whole(out, {x, weight, none, out}));
  CHECK_EQ(linear_workspace(out, {x, weight, none, out}), (32 << 20) + 17 * 8 * 4);

  const Tensor odd_weight = at(2, {7, 8}), odd_out = at(3, {17, 7});
  CHECK(is_whole(odd_out, {x, odd_weight}));
  CHECK_FALSE(is_whole(odd_out, {x, odd_weight, at(4, {7})}));

  const auto wide = [](const Tensor& tensor) { return with(tensor, DType::fp32); };
  CHECK(is_whole(wide(out), {wide(x), wide(weight), none, wide(out)}));
}

TEST_CASE_FIXTURE(Products, "linear names the argument that is wrong") {
  const Tensor x = at(1, {20, 8}), weight = at(2, {8, 8}), out = at(3, {20, 8});
  const auto call = [&](const Tensor& to, const LinearInputs& inputs,
                        std::optional<Workspace> workspace = none) {
    linear(engine, nullptr, to, inputs, workspace.value_or(room));
  };
  CHECK_ERROR(call(x, {x, weight}), invalid_argument, "out overlaps x");
  CHECK_ERROR(call(out, {x, at(2, {8, 9})}), invalid_argument, "weight has shape [8, 9]");
  CHECK_ERROR(call(out, {x, at(2, {8})}), invalid_argument, "[out_features, in_features]");
  CHECK_ERROR(call(out, {x, with(weight, DType::fp32)}), invalid_argument, "weight is fp32");
  CHECK_ERROR(call(out, {x, weight, at(4, {7})}), invalid_argument, "bias has shape [7]");
  CHECK_ERROR(call(out, {x, weight, none, at(4, {8})}), invalid_argument, "residual has shape");
  CHECK_ERROR(call(out, {x, weight, none, at(3, {20, 8}, {}, 8)}), invalid_argument,
              "out overlaps residual");
  CHECK_ERROR(call(out, {x, weight}, Workspace{}), invalid_argument, "the workspace is 0 bytes");
  CHECK_ERROR(call(out, {x, weight}, Workspace{x.data, room.bytes}), invalid_argument,
              "overlaps x");
}

TEST_CASE_FIXTURE(Products, "ranks load every kernel first and keep their grids resident") {
  for (const bool share_a_gpu : {true, false}) {
    const auto ranks = connect(engine, 2, [&](int rank) { return on(share_a_gpu ? 0 : rank); });
    CHECK(ranks[1].has_peer_memory());
    CHECK_FALSE(ranks[1].has_nccl());
    const int loaded = stand_in::libraries_loaded();
    for (const std::int64_t rows : {1, 16}) {
      for (const std::int64_t inputs : {7, 4096}) {
        linear_allreduce(ranks[1], nullptr, at(1, {rows, 8000}),
                         {at(2, {rows, inputs}), at(3, {8000, inputs})});
        CHECK_LE(stand_in::last_launch().grid[0], share_a_gpu ? 50 : 200);
        CHECK_EQ(stand_in::last_launch().device, share_a_gpu ? 0 : 1);
      }
    }
    CHECK_EQ(stand_in::libraries_loaded(), loaded);
  }
}

TEST_CASE_FIXTURE(Products, "if one rank cannot get ready then all of them say why") {
  const auto errors = [&](const CommunicatorOptions& second, int second_size = 2) {
    return as_ranks(2, [&](int rank, const Communicator::AllGather& all_gather) {
      const Communicator made(engine, rank, rank == 0 ? 2 : second_size, all_gather,
                              rank == 0 ? on(0) : second);
    });
  };
  for (const std::string& error : errors(on(9))) CHECK_HAS(error, "there is no device 9");
  for (const std::string& error : errors(on(2)))
    CHECK_HAS(error, "no route", "out of reach", "absent.so");
  for (const std::string& error : errors({.dtypes = {DType::int32}})) CHECK_HAS(error, "int32");
  for (const std::string& error : errors({.dtypes = {DType::bf16}, .peer_memory = false}))
    CHECK_HAS(error, "rank 1: peer_memory is off");
  const auto disagreeing = errors(on(1), 3);
  CHECK_HAS(disagreeing[0], "the ranks must agree");
  CHECK_HAS(disagreeing[1], "2 parts for 3 ranks");
  CHECK_ERROR(Communicator(engine, 0, 9, {}), invalid_argument, "1 to 8 ranks");
}

TEST_CASE_FIXTURE(Products, "a communicator's memory goes with its last user") {
  const int before = stand_in::allocations();
  const auto held = [&] { return stand_in::allocations() - before; };
  std::vector<Communicator> ranks = connect(engine, 2, [](int rank) { return on(rank); });
  const int of_two = held();
  REQUIRE_GT(of_two, 0);
  ranks.pop_back();
  CHECK_EQ(held(), of_two);  // The other rank may still write to it.
  ranks.clear();
  CHECK_EQ(held(), 0);

  Stream stream = stand_in::new_stream(stand_in::new_context(0));
  stand_in::begin_graph(stream);
  linear_allreduce(connect(engine, 2, [](int rank) { return on(rank); })[0], stream, at(1, {1, 8}),
                   {at(2, {1, 8}), at(3, {8, 8})});
  CHECK_EQ(held(), of_two);
  stand_in::end_graph(stream);
  as_ranks(2, [&](int rank, const Communicator::AllGather& all_gather) {
    const Communicator without_a_route(engine, rank, 2, all_gather, on(2 * rank));
  });
  CHECK_EQ(held(), 0);
}

TEST_CASE_FIXTURE(Products, "linear_allreduce keeps its grid resident in a green context") {
  for (const int device_of_second : {0, 1}) {
    const auto ranks = connect(engine, 2, [&](int rank) { return on(rank * device_of_second); });
    linear_allreduce(ranks[0], stand_in::new_stream(stand_in::new_context(0, 8)), at(1, {1, 8192}),
                     {at(2, {1, 64}), at(3, {8192, 64})});
    CHECK_EQ(stand_in::last_launch().grid[0], device_of_second == 0 ? 4 : 16);
  }
}

TEST_CASE_FIXTURE(Products, "linear_allreduce names the argument that is wrong") {
  const Communicator alone = connect(engine, 1, [](int) { return on(1); })[0];
  const auto call = [&](const Tensor& out, const Tensor& x, const Tensor& weight) {
    linear_allreduce(alone, nullptr, out, {x, weight});
  };
  const Tensor out = at(1, {2, 8}), x = at(2, {2, 4}), weight = at(3, {8, 4});
  const auto half = [](const Tensor& tensor) { return with(tensor, DType::fp16); };
  CHECK_ERROR(call(at(1, {2, 8}, {9, 1}), x, weight), invalid_argument, "must be contiguous");
  CHECK_ERROR(call(half(out), half(x), half(weight)), invalid_argument, "communicator's dtypes");
  CHECK_ERROR(call(out, with(x, DType::bf16, 0), weight), invalid_argument, "is on device 1");
  CHECK_ERROR(call(at(1, {2, 200000}), x, at(3, {200000, 4})), invalid_argument, "needs NCCL");
}

}  // namespace fusejit::test::linear_tests
