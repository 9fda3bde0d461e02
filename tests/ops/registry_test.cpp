// An op that is made at run time, with a kernel for Hopper beside its portable one.
#include "deploy/job.hpp"
#include "deploy/pack.hpp"
#include "ops/core/launcher.hpp"
#include "support/hash.hpp"
#include "tests/ops/fake_tensors.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test::registry_tests {
namespace {

const std::string source = R"(
namespace fusejit {
template <class Spec> __global__ void portable(void*) { wait_for_previous_kernel(); }
template <class Spec> __global__ void hopper(void*) {
  wait_for_previous_kernel();
  asm volatile("wgmma.fence.sync.aligned;");
}
})";

OpKernel kernel_of(const char* entry, int only_on) {
  const auto plan = [entry](const Spec& spec, int /*variant*/, Arch /*arch*/) {
    Program program = spec.program("core/prelude", entry);
    std::vector files = *program.files;
    files.insert(files.begin(), {"made.cuh", source, hex(sha256(source))});
    program.files = std::make_shared<const std::vector<SourceFile>>(std::move(files));
    return program;
  };
  return {.plan = plan, .only_on = only_on};
}

const OpKernel portable = kernel_of("portable", 0), hopper = kernel_of("hopper", 90);

Op description(std::string name, std::vector<const OpKernel*> kernels = {&portable, &hopper}) {
  return {.name = std::move(name),
          .summary = "does nothing",
          .signature = {"x: dtype[..., width]\n-> out: like x", {{"width"}, {"dtype"}}},
          .kernels = std::move(kernels),
          .run =
              [](const Call& call, const Launcher& launcher) {
                launcher.launch(launcher.can_run(hopper) ? hopper : portable, 0, {1, 128},
                                call["out"].data());
              },
          .samples = {"width=8 dtype=bf16"}};
}

const Op& made() {
  static const Op& op = add_op(description("made"));
  return op;
}

}  // namespace

TEST_CASE("an op that is added at run time is checked, recorded, packed and launched") {
  const Scratch scratch;
  const auto run = [](const Config& config, int device, std::int64_t width = 8) {
    Call(made(), with(at(1, {4, 8}), DType::bf16, device), at(2, {4, width}))
        .run(Engine(config), nullptr);
    return stand_in::last_launch().symbol;
  };
  Config config = scratch.config();
  config.record = scratch / "used.json";
  CHECK_ERROR(run(config, 2, 7), invalid_argument, "made: out has shape [4, 7]");
  CHECK_HAS(run(config, 2), "portable");

  const Manifest recorded = Manifest::from_file(config.record);
  CHECK_HAS(recorded.to_json(), R"({"op": "made", "width": 8, "dtype": "bf16"})");
  REQUIRE(pack(scratch.config(), recorded, scratch / "made.fjb", {.archs = {"80,90"}},
               Existing::replaced)
              .failures.empty());
  const Config frozen{
      .cache_size = 0, .bundles = {scratch / "made.fjb"}, .compile = CompileMode::off};
  CHECK_HAS(run(frozen, 0), "hopper");
  CHECK_HAS(run(frozen, 2), "portable");
}

TEST_CASE("a kernel for one architecture is built for it alone, with its own instructions") {
  const Manifest manifest = Manifest().add_op(made().name + " width=8 dtype=bf16");
  std::vector<std::string> targets;
  for (const Job& job : jobs_for(manifest, {{80}, {90}, {100}}))
    targets.emplace_back(job.request().key["arch"]);
  CHECK(targets == std::vector<std::string>{"sm_80", "sm_90", "sm_90a", "sm_100"});
}

TEST_CASE("an op needs a free name, a portable kernel and a sound signature") {
  CHECK_ERROR(add_op(description("rms_norm")), invalid_argument, "already an op named rms_norm");
  CHECK_ERROR(add_op(description("other", {&hopper})), invalid_argument, "every architecture");
  CHECK_ERROR(find_op("other"), invalid_argument, "unknown op");
  CHECK_ERROR(Signature("x dtype[n]", {}), invalid_argument, "colon after 'x'");
  CHECK_ERROR(Signature("x: dtype[n", {}), invalid_argument, "needs a ]");
  CHECK_ERROR(Signature("x: [n]\n-> out: like y", {}), invalid_argument, "no tensor 'y'");
  CHECK_ERROR(Signature("x: [n]\n-> out: dtype[m]", {}), invalid_argument, "out",
              "from the inputs");
  std::string many;
  for (int i = 0; i < 40; ++i) many += formatted("x{0}: [n{0}?]\n", i);
  CHECK_ERROR(Signature(many, {}), invalid_argument, "at most 32");
}

TEST_CASE("of threads that add an op of one name, one succeeds") {
  std::atomic<int> added = 0;
  in_threads(8, [&](int /*thread*/) {
    added += unmet([] { add_op(description("raced")); }, ErrorKind::invalid_argument, {"already"})
                     .empty()
                 ? 0
                 : 1;
  });
  CHECK_EQ(added.load(), 1);
}

}  // namespace fusejit::test::registry_tests
