// What holds for every op in the registry, against the stand-in driver.
#include <set>

#include "tests/ops/allocations.hpp"
#include "tests/ops/example.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test::every_op_tests {
namespace {

/// It would need the real driver.
Config without_cublas(const Scratch& scratch) {
  Config config = scratch.config();
  config.cublaslt = scratch / "absent.so";
  return config;
}

Communicator alone(const Engine& engine) {
  return {engine,
          0,
          1,
          [](const std::string& mine) { return std::vector{mine}; },
          {.dtypes = {DType::bf16}, .nccl = false}};
}

struct EveryOp {
  /// Calls visit(op, example).
  template <class Visit>
  void for_each_op(Visit visit) const {
    REQUIRE_GE(all_ops().size(), 15);
    for (const Op* op : all_ops()) {
      INFO(op->name);
      visit(*op, Example(*op, communicator));
    }
  }

  /// Calls visit(op, declaration, index, example) for each tensor that the example has.
  template <class Visit>
  void for_each_tensor(Visit visit) const {
    for_each_op([&](const Op& op, const Example& example) {
      for (std::size_t i = 0; i < example.tensors.size(); ++i) {
        INFO(op.signature.tensors[i].name);
        if (example.tensors[i]) visit(op, op.signature.tensors[i], i, example);
      }
    });
  }

  Scratch scratch;
  Engine engine{without_cublas(scratch)};
  Communicator communicator = alone(engine);
};

}  // namespace

TEST_CASE_FIXTURE(EveryOp, "every op launches, and then allocates nothing") {
  for_each_op([&](const Op& /*op*/, const Example& example) {
    example.run(engine);
    stand_in::set_recording(false);
    const long launches = stand_in::launches(), before = allocations();
    example.run(engine);
    const long made = allocations() - before;
    stand_in::set_recording(true);
    CHECK_GT(stand_in::launches(), launches);
    CHECK_EQ(made, 0);
  });
}

TEST_CASE_FIXTURE(EveryOp, "a call and a manifest give every op the same parameters") {
  for_each_op([&](const Op& op, const Example& example) {
    Call call = example.call();
    call.check();
    const Spec called = call.settled();
    CHECK_EQ(Spec(op, called.params()).key(), called.key());
  });
}

TEST_CASE_FIXTURE(EveryOp, "every op names a tensor that is malformed") {
  for_each_tensor([&](const Op& op, const Signature::Tensor& its, std::size_t i,
                      const Example& valid) {
    const auto run_with = [&](auto change) {
      Example example = valid;
      change(*example.tensors[i]);
      example.run(engine);
    };
    const std::string name = op.name + ": " + its.name;
    CHECK_ERROR(run_with([](Tensor& it) { it.dtype = DType::int64; }), invalid_argument,
                name + " is int64");
    CHECK_ERROR(run_with([](Tensor& it) { it.shape = {}; }), invalid_argument, name + " has ");
    CHECK_ERROR(run_with([](Tensor& it) { it.data = nullptr; }), invalid_argument, name, "null");
    if (size_of(valid.tensors[i]->dtype) > 1) {
      CHECK_ERROR(run_with([](Tensor& it) { it.data = static_cast<char*>(it.data) + 1; }),
                  invalid_argument, name, "element size");
    }
    for (std::size_t dim = 0; dim < valid.tensors[i]->shape.size(); ++dim)
      CHECK_ERROR(run_with([&](Tensor& it) { it.shape[dim] = -2; }), invalid_argument, op.name,
                  "-2");
  });
}

TEST_CASE_FIXTURE(EveryOp,
                  "every op refuses an output of another size or a tensor of another device") {
  for_each_tensor(
      [&](const Op& op, const Signature::Tensor& its, std::size_t i, const Example& valid) {
        for (std::size_t dim = 0; i >= op.signature.inputs && dim < valid.tensors[i]->shape.size();
             ++dim) {
          Example example = valid;
          ++example.tensors[i]->shape[dim];
          CHECK_ERROR(example.run(engine), invalid_argument, its.name + " has shape");
        }
        Example example = valid;
        for (std::optional<Tensor>& tensor : example.tensors) {
          if (tensor) tensor->device = &tensor == &example.tensors[i] ? 1 : 0;
        }
        CHECK_ERROR(example.run(engine), invalid_argument, its.name + " is on device 1");
      });
}

TEST_CASE_FIXTURE(EveryOp, "what an op writes may be only the inputs that its signature says") {
  for_each_tensor(
      [&](const Op& /*op*/, const Signature::Tensor& its, std::size_t i, const Example& valid) {
        for (std::size_t other = 0; its.is_written && other < valid.tensors.size(); ++other) {
          if (other == i || !valid.tensors[other]) continue;
          INFO(other);
          Example example = valid;
          Tensor &written = *example.tensors[i], &under = *example.tensors[other];
          written.data = under.data;
          if ((its.over & set_of(other)) != 0 && written.dtype == under.dtype &&
              written.shape == under.shape) {
            CHECK_NOTHROW(example.run(engine));
            written.data = static_cast<char*>(under.data) + 4;
          }
          CHECK_ERROR(example.run(engine), invalid_argument, its.name, "overlaps");
        }
      });
}

TEST_CASE_FIXTURE(EveryOp, "a call that is remembered finds what it did the first time") {
  for_each_op([&](const Op& op, const Example& example) {
    const auto findings = [&] {
      Call call = example.call();
      call.check();
      std::string all = formatted("{} {} {}", call.key(), call.rows(), call.workspace_bytes());
      for (std::size_t i = 0; i < op.signature.tensors.size(); ++i) {
        all += formatted(" {} {}", call.tensor(i).empty(), call.tensor(i).contiguous());
        for (const Signature::Form& form : op.signature.tensors[i].forms)
          all += to_text(call.shape_of(form));
      }
      return all;
    };
    in_threads(1, [&](int /*thread*/) {  // It has remembered nothing.
      const std::string first = findings();
      CHECK_EQ(findings(), first);
    });
  });
}

TEST_CASE_FIXTURE(EveryOp, "a call that passed does not let one through that differs in one way") {
  for_each_tensor(
      [&](const Op& /*op*/, const Signature::Tensor& its, std::size_t i, const Example& valid) {
        const auto refuses = [&](const char* message, auto change) {
          Example example = valid;
          for (std::optional<Tensor>& tensor : example.tensors) {
            if (tensor) tensor->device = 0;
          }
          example.run(engine);
          change(*example.tensors[i]);
          for (int time = 0; time < 2; ++time)
            CHECK_ERROR(example.run(engine), invalid_argument, message);
        };
        refuses("int64", [](Tensor& it) { it.dtype = DType::int64; });
        refuses("null", [](Tensor& it) { it.data = nullptr; });
        if (size_of(valid.tensors[i]->dtype) > 1)
          refuses("element size", [](Tensor& it) { it.data = static_cast<char*>(it.data) + 1; });
        refuses("device 1", [](Tensor& it) { it.device = 1; });
        refuses("-2", [](Tensor& it) { it.shape[it.shape.size() - 1] = -2; });
        refuses("one stride per", [](Tensor& it) { it.strides = {1, 1, 1, 1, 1, 1, 1}; });
        if (!its.is_written) return;
        refuses("elements overlap", [](Tensor& it) {
          while (it.strides.size() < it.shape.size()) it.strides.push_back(0);
        });
      });
}

TEST_CASE("remembered calls are told apart, however many there are") {
  const Op& op = find_op("rms_norm");
  for (int round = 0; round < 3000; ++round) {
    const int which = round % 2 == 0 ? round / 2 : round % 7;  // New ones, between a few old ones.
    const int rows = 2 + which / 4, step = which % 2 == 0 ? 8 : -8;
    const float eps = which % 4 < 2 ? 0.5f : 0.25f;
    Tensor x = at(round + 1, {rows, 8});
    x.strides = {step, 1};
    Call call(op, x, std::nullopt, eps, 0.0f, false);
    call.check();
    REQUIRE_EQ(call.rows(), rows);
    REQUIRE_EQ(call.real("eps"), eps);
    const auto start = reinterpret_cast<std::uintptr_t>(x.data);
    REQUIRE_EQ(call["x"].spans(start - 1, start), step < 0);
    REQUIRE_EQ(call["x"].spans(start + 16, start + 17), step > 0);
  }
}

TEST_CASE("an op's own check runs on every call") {
  int checks = 0;
  static Op op = find_op("rms_norm");
  op.check = [&](Call& /*call*/) { ++checks; };
  const Tensor x = at(1, {8});
  for (int time = 0; time < 3; ++time) Call(op, x, std::nullopt).check();
  CHECK_EQ(checks, 3);
}

TEST_CASE("an op's gradient takes only what the op can give it") {
  int count = 0;
  for (const Op* op : all_ops()) {
    if (op->gradient.empty()) continue;
    std::set<std::string> known{"dy"};
    for (const Signature::Tensor& tensor : op->signature.tensors)
      known.insert({tensor.name, 'd' + tensor.name, tensor.name + "_grad"});
    for (const int option : op->signature.options)
      known.insert(op->signature.variables[option].name);
    const Signature& backward = find_op(op->gradient).signature;
    for (const Signature::Tensor& tensor : backward.tensors) CHECK(known.contains(tensor.name));
    for (const int option : backward.options)
      CHECK(known.contains(backward.variables[option].name));
    ++count;
  }
  CHECK_GE(count, 5);
}

TEST_CASE_FIXTURE(EveryOp, "architectures that share cubins have the same variants of every op") {
  for_each_op([&](const Op& /*op*/, const Example& example) {
    Call call = example.call();
    call.check();
    const Spec spec = call.settled();
    const auto portable = [&](Arch arch) {
      std::vector<std::string> all;
      for (const Spec::Variant variant : spec.variants(arch)) {
        if (variant.kernel->only_on == 0) all.push_back(spec.plan(variant, arch).preamble());
      }
      REQUIRE_FALSE(all.empty());
      return all;
    };
    for (const auto& [older, newer] : {std::pair{80, 86}, {80, 89}, {100, 103}, {120, 121}})
      CHECK(portable({older}) == portable({newer}));
  });
}

}  // namespace fusejit::test::every_op_tests
