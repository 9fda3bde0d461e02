#include <csignal>

#include <nlohmann/json.hpp>

#include "cli/workers.hpp"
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
  for (const auto& [variable, value] :
       Environment{{"FUSEJIT_CACHE_DIR", "/dev/null/x"}, {"FUSEJIT_NVRTC", "/none"}}) {
    const Result result = run_cli(
        scratch, {"warm", "--op", "rms_norm hidden=8 dtype=fp16", "--arch", "90", "-j1", "--json"},
        {{variable, value}});
    CHECK_EQ(result.code, 1);
    CHECK_EQ(counts(result), "0 0 2");
    CHECK_HAS(result.err, "FAILED");
  }
  const Result crowded =
      run_cli(scratch, {"warm", "--op", "rms_norm hidden=8,16 dtype=fp16", "--arch", "90", "-j1"},
              {{"FUSEJIT_CACHE_SIZE", "64k"}});
  CHECK_EQ(crowded.code, 1);
  CHECK_HAS(crowded.err, "did not fit in the cache");
}

TEST_CASE("warm reports every failure and goes on with the rest") {
  const Scratch scratch;
  scratch.write("m.json", R"({"version": 1, "arch": 90, "kernels": [
      {"source": "static_assert(N % 2 == 0); __global__ void k() {}", "entry": "k", "params": {"N": [1, 2, 3, 4]}}]})");
  const Result result = run_cli(scratch, {"warm", "m.json", "--json"});
  CHECK_EQ(result.code, 1);
  CHECK_EQ(counts(result), "2 0 2");
  CHECK_HAS(result.err, "FAILED k N=1", "FAILED k N=3", "static assertion failed");
  CHECK_HAS(json::parse(result.out).at("failures").at(1).dump(), "N=3", "kernel.cu(1)");
}

TEST_CASE("a worker that dies fails only its own kernel") {
  std::string statuses(6, '?');
  const auto work = [](std::size_t job) {
    if (job % 3 == 1) raise(SIGKILL);
    return Outcome{Outcome::Status::compiled, std::string(1 << 20, 'x')};
  };
  cli::run_in_workers(6, 2, work, [&](std::size_t job, const Outcome& outcome) {
    statuses[job] = contains(outcome.message, "died")   ? 'd'
                    : outcome.message.size() == 1 << 20 ? 'c'
                                                        : '!';
  });
  CHECK_EQ(statuses, "cdccdc");
}

TEST_CASE("warm --check compiles nothing and lists what is missing") {
  const Scratch scratch;
  run_cli(scratch, {"warm", "--op", "rms_norm hidden=8 dtype=bf16", "--arch", "80"});
  const auto check = [&](const std::string& widths, const char* arch) {
    return run_cli(scratch, {"warm", "--check", "--op", "rms_norm dtype=bf16 hidden=" + widths,
                             "--arch", arch});
  };
  CHECK_EQ(check("8", "80,89").code, 0);
  CHECK_EQ(check("8", "90").code, 1);
  CHECK_HAS(check("8,16", "80").out, "missing: rms_norm hidden=16", "2 cached, 2 missing");
  CHECK_EQ(scratch.files("cache", ".fjk").size(), 2);
}

TEST_CASE("Ctrl-C leaves a valid cache") {
  const Scratch scratch;
  Process warming({build_folder() / "../fusejit", "warm", "--arch", "80,89,90", "-j", "3", "--op",
                   "rms_norm hidden=8,16,24,32,40,48 dtype=bf16,fp16,fp32"},
                  sandbox(scratch));
  wait_for([&] { return scratch.files("cache", ".fjk").size() >= 3; });
  warming.signal(SIGINT);
  const Result result = warming.wait();
  CHECK_EQ(result.code, 130);
  CHECK_HAS(result.err, "interrupted");
  CHECK_FALSE(contains(result.err, "FAILED"));
  CHECK_HAS(run_cli(scratch, {"cache", "verify"}).out, " 0 damaged, 0 leftover");
}

TEST_CASE("progress is a bar on a terminal") {
  const Scratch scratch;
  const std::string command = shell_word(build_folder() / "../fusejit") +
                              " warm --arch 90 --op 'rms_norm hidden=8 dtype=bf16'";
  const Result result =
      Process({"script", "-qec", command, "/dev/null"}, sandbox(scratch, {{"TERM", "xterm"}}))
          .wait();
  CHECK_HAS(result.out, "\r[###############               ] 1/2", "2 compiled");
  CHECK_FALSE(contains(result.out, "compiled rms_norm"));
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
           {"rms_norm hidden=0 dtype=bf16", "it must be 1 to 1048576"},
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
