// Runs over the table of ops, so that a new op is covered without a new test.
#include <climits>
#include <ranges>

#include "deploy/job.hpp"
#include "jit/compiler.hpp"
#include "jit/nvrtc.hpp"
#include "tests/helpers.hpp"
#include "tests/runner.hpp"
#include "tests/stress/scale.hpp"

namespace fusejit::test {
namespace {

void compile_samples(int number, int most_of_each_op = INT_MAX) {
  const Toolchain toolchain = find_toolchain(Config::from_environment().nvrtc);
  if (std::ranges::count(Nvrtc::open(toolchain).architectures(), number) == 0) {
    CHECK_ERROR(check_supported(toolchain, {number}), no_compiler, Arch{number}.name());
    SKIP("this NVRTC lacks the architecture");
  }
  Manifest manifest;
  for (const Op* op : all_ops()) {
    REQUIRE_FALSE(op->samples.empty());
    for (const std::string_view sample : op->samples | std::views::take(most_of_each_op))
      manifest.add_op(formatted("{} {}", op->name, sample));
  }
  const auto jobs = jobs_for(manifest, {{number}});
  REQUIRE_FALSE(jobs.empty());
  for (const Job& job : jobs) {
    INFO(job.describe());
    const Binary binary = compile(toolchain, job.request().program, job.arch);
    CHECK_EQ(binary.log, "");
    CHECK_EQ(binary.cubin.find(".nv.global"), std::string::npos);  // See FUSEJIT_CONSTANT.
    CHECK_EQ(binary.waits, number >= 90);
    if (job.request().key["variant aligned"] == "false") continue;  // Correct, but not tuned.
    // Each NVRTC allocates registers in its own way. docs/performance.md has the others' spills.
    if (toolchain.id.major == 13 && toolchain.id.minor == 0) {
      CHECK_EQ(binary.resources.spill_bytes, 0);
      CHECK_EQ(binary.resources.local_bytes, 0);
    } else {
      WARN_EQ(binary.resources.spill_bytes, 0);
    }
  }
}

}  // namespace

TEST_CASE("every op compiles without spills for sm_80") {
  compile_samples(80, short_or_long(1, INT_MAX));
}
TEST_CASE("every op compiles without spills for sm_89") {
  if (short_or_long(1, 0) != 0) SKIP("./dev stress nvrtc runs it");
  compile_samples(89);
}
TEST_CASE("every op compiles without spills for sm_90") { compile_samples(90); }
TEST_CASE("every op compiles without spills for sm_100") {
  if (short_or_long(1, 0) != 0) SKIP("./dev stress nvrtc runs it");
  compile_samples(100);
}
TEST_CASE("every op compiles without spills for sm_120") {
  compile_samples(120, short_or_long(1, INT_MAX));
}

}  // namespace fusejit::test
