#include <list>

#include "tests/helpers.hpp"

namespace fusejit::test {

TEST_CASE("record then pack then rerun compiles nothing") {
  const Scratch scratch;
  scratch.write("src/k.cu", "#include \"k.h\"");
  scratch.write("src/k.h", "#include <cuda_bf16.h>\n__global__ void k(T*) {}");
  const std::string text =
      "string=#include <cstdint>\n__global__ void k(char* p) { *p = S[N] + X; }";
  CHECK_EQ(run_probe(scratch, {"launch=64", "launch-unaligned=128", "file=src/k.cu", text},
                     {{"FUSEJIT_RECORD", "out/r.json"}})
               .err,
           "");
  CHECK_HAS(run_probe(scratch, {"string=a typo"}, {{"FUSEJIT_RECORD", "out/r.json"}}).err,
            "cannot compile");
  CHECK_EQ(scratch.files("out").size(), 1);

  // On another machine: no sources, no cache and no GPU.
  const Scratch builder;
  fs::copy(scratch / "out/r.json", builder.path());
  CHECK_HAS(
      run_cli(builder, {"pack", "r.json", "-o", scratch / "m.fjb"}, {{"STAND_IN_NO_DEVICES", "1"}})
          .out,
      "6 compiled");

  fs::remove_all(scratch / "cache");
  const Result rerun = run_probe(
      scratch, {"launch-unaligned=64", "launch=128", "file=src/k.cu", text},
      {{"FUSEJIT_BUNDLES", "m.fjb"}, {"FUSEJIT_COMPILE", "off"}, {"FUSEJIT_NVRTC", "/none"}});
  CHECK_EQ(rerun.err, "");
  CHECK_HAS(rerun.out, "compiles=0 disk_hits=0 bundle_hits=4");
  CHECK_FALSE(fs::exists(scratch / "cache"));
}

TEST_CASE("many processes record into one file and none is lost") {
  const Scratch scratch;
  Manifest expected;
  std::list<Process> processes;
  for (int i = 1; i <= 24; ++i) {
    expected.add_op(formatted("rms_norm dtype=bf16 eps=1e-5 hidden={}", i));
    // A miss is recorded before it fails, so nothing needs compiling.
    processes.emplace_back(
        std::vector<std::string>{build_folder() / "probe", formatted("launch={}", i)},
        sandbox(scratch, {{"FUSEJIT_RECORD", scratch / "r.json"}, {"FUSEJIT_COMPILE", "off"}}));
  }
  for (Process& process : processes) CHECK_FALSE(contains(process.wait().err, "warning"));
  CHECK_EQ(slurp(scratch / "r.json"), expected.add_arch("90").to_json());
  CHECK_EQ(scratch.files("").size(), 1);
}

TEST_CASE("recording loses nothing that someone wrote and fails no call") {
  const Scratch scratch;
  const Environment recording{{"FUSEJIT_RECORD", "r.json"}};
  const std::string by_hand =
      R"({"version": 1, /* mine */ "ops": [{"op": "rms_norm", "hidden": [1, 2], "dtype": "fp16"}]})";
  scratch.write("r.json", by_hand);
  CHECK_HAS(run_probe(scratch, {"launch=8"}, recording).err, "the original is kept");
  CHECK_EQ(Manifest::from_file(scratch / "r.json").size(), 3);
  CHECK_EQ(slurp(scratch.files("", ".orig").at(0)), by_hand);

  scratch.write("r.json", "{ broken");
  const Result result = run_probe(scratch, {"launch=8", "launch=16"}, recording);
  CHECK_EQ(result.code, 0);
  CHECK_EQ(split(result.err, "\n").size(), 1);
  CHECK_HAS(result.err, "cannot record", "r.json:1");
  CHECK_EQ(slurp(scratch / "r.json"), "{ broken");
  CHECK_HAS(run_probe(scratch, {"launch=8"}, {{"FUSEJIT_RECORD", "/dev/null/r.json"}}).err,
            "cannot record");
}

}  // namespace fusejit::test
