#include <nlohmann/json.hpp>

#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

using nlohmann::json;

std::string counts(const Result& result) {
  const json report = json::parse(result.out);
  return formatted("{} {} {}", report.at("compiled").dump(), report.at("cached").dump(),
                   report.at("failed").dump());
}

}  // namespace

TEST_CASE("warm fills the cache for several architectures without a GPU") {
  const Scratch scratch;
  const std::vector<std::string> command{
      "warm",   "--op",      "rms_norm hidden=64,128 dtype=torch.bfloat16 eps=0.00001",
      "--arch", "9.0,SM_80", "--json"};
  const Environment no_gpu{{"STAND_IN_NO_DEVICES", "1"}};
  const Result first = run_cli(scratch, command, no_gpu);
  CHECK_EQ(first.code, 0);
  CHECK_EQ(counts(first), "8 0 0");
  CHECK_HAS(first.err, "[8/8] compiled rms_norm");
  CHECK_EQ(counts(run_cli(scratch, command, no_gpu)), "0 8 0");
  CHECK_HAS(run_probe(scratch, {"launch=64", "launch-unaligned=128"}).out, "compiles=0");
  CHECK_HAS(run_cli(scratch, {command.begin(), command.begin() + 3}, no_gpu).err, "--arch sm_90");
}

TEST_CASE("warm fails when it cannot keep what it compiles") {
  const Scratch scratch;
  for (const auto& [variable, value] : Environment{{"FUSEJIT_CACHE_DIR", "/dev/null/x"},
                                                   {"FUSEJIT_CACHE_SIZE", "1k"},
                                                   {"FUSEJIT_NVRTC", "/none"}}) {
    const Result result =
        run_cli(scratch, {"warm", "--op", "rms_norm hidden=8 dtype=fp16", "--arch", "90", "--json"},
                {{variable, value}});
    CHECK_EQ(result.code, 1);
    CHECK_EQ(counts(result), "0 0 2");
    CHECK_HAS(result.err, "FAILED");
  }
}

TEST_CASE("bad arguments get the likely intended name and exit code 2") {
  const Scratch scratch;
  for (const auto& [op, message] : std::map<std::string, std::string>{
           {"rmsnorm hidden=8", "did you mean 'rms_norm'"},
           {"rms_norm hiden=8", "did you mean 'hidden'"},
           {"rms_norm hidden_size=8", "did you mean 'hidden'"},
           {"rms_norm hidden=8", "needs the parameter dtype"},
           {"rms_norm hidden=8.5 dtype=bf16", "hidden: '8.5' is not a whole number"},
           {"rms_norm hidden=4,096 dtype=bf16", "a comma separates values"},
           {"rms_norm hidden=0 dtype=bf16", "at least 1"},
           {"rms_norm hidden=8 hidden=9 dtype=bf16", "twice"},
           {"rms_norm hidden= dtype=bf16", "hidden"},
           {"rms_norm hidden=8 dtype=int8", "must be fp32, fp16 or bf16"},
           {"rms_norm hidden=8 dtype=bf16 eps=nan", "finite"},
           {"rms_norm 8", "name=value"},
           {"", "name an op"}}) {
    const Result result = run_cli(scratch, {"warm", "--op", op, "--arch", "90"});
    CHECK_EQ(result.code, 2);
    CHECK_HAS(result.err, message);
  }
  CHECK_HAS(
      run_cli(scratch, {"warm", "--op", "rms_norm hidden=8 dtype=bf16", "--arch", "sm90x"}).err,
      "did you mean 'sm_90'");
  CHECK_HAS(run_cli(scratch, {"wram"}).err, "did you mean 'warm'");
  CHECK_EQ(run_cli(scratch, {"cache"}).code, 2);
  CHECK_EQ(run_cli(scratch, {"warm", "--nonsense"}).code, 2);
  CHECK_HAS(run_cli(scratch, {"--version"}).out, "fusejit 0.");
  CHECK(scratch.files("").empty());
}

}  // namespace fusejit::test
