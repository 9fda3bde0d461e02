#include <list>

#include "tests/users.hpp"

namespace fusejit::test {
namespace {

/// Whether `text` can be made from `original` by insertions alone.
bool keeps_all_of(std::string_view text, std::string_view original) {
  for (const char c : text) {
    if (original.starts_with(c)) original.remove_prefix(1);
  }
  return original.empty();
}

}  // namespace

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
  CHECK_EQ(run_probe(scratch, {"launch=8"}, recording).err, "");
  CHECK_EQ(Manifest::from_file(scratch / "r.json").size(), 3);
  CHECK(keeps_all_of(slurp(scratch / "r.json"), by_hand));

  scratch.write("r.json", "{ broken");
  const Result result = run_probe(scratch, {"launch=8", "launch=16"}, recording);
  CHECK_EQ(result.code, 0);
  CHECK_EQ(split(result.err, "\n").size(), 1);
  CHECK_HAS(result.err, "cannot record", "r.json:1");
  CHECK_EQ(slurp(scratch / "r.json"), "{ broken");
  CHECK_HAS(run_probe(scratch, {"launch=8"}, {{"FUSEJIT_RECORD", "/dev/null/r.json"}}).err,
            "cannot record");
}

TEST_CASE("recording only inserts into a manifest in any form that a person writes") {
  const std::string op = R"({"op": "rms_norm", "hidden": 1, "dtype": "fp16", "comment": "]\"//"})";
  const std::string source = R"("entry": "k", "source": ["// One", "__global__ void k() {}"])";
  for (const std::string& by_hand : std::vector<std::string>{
           R"({"version":1})", "\xEF\xBB\xBF// {\r\n{\"version\": 1 // last\r\n} /* ] */",
           R"({"ops": [/* none */], "kernels": [], "arch": [], "version": 1})",
           R"({"version": 1, "arch": 80, "o\u0070s": )" + op + "}",
           "{\"version\": 1, \"ops\": [\n\t" + op + " // why\n\t// and more\n]}",
           R"({"version": 1, "kernels": {)" + source + R"(, "params": {"N": [7, 9]}}})",
           R"({"version": 1, "kernels": [{)" + source + R"(, "params": []}]})"}) {
    INFO(by_hand);
    const Scratch scratch;
    const fs::path path = scratch.write("r.json", by_hand);
    Manifest expected = Manifest::from_json(by_hand).add_arch("90");
    expected.add_op("rms_norm dtype=bf16 eps=1e-5 hidden=2");
    for (const int n : {1, 3})
      expected.add_kernel("// One\n__global__ void k() {}", "k", {{"N", n}});
    const Environment recording{{"FUSEJIT_RECORD", path}, {"FUSEJIT_COMPILE", "off"}};
    CHECK_EQ(run_probe(scratch, {"miss=1,3"}, recording).err, "");
    CHECK_EQ(Manifest::from_file(path).to_json(), expected.to_json());
    CHECK(keeps_all_of(slurp(path), by_hand));
    CHECK_EQ(scratch.files("").size(), 1);
  }
}

TEST_CASE("recording keeps references to files and copies no source that has one") {
  const Scratch scratch;
  scratch.write("src/k.cu", "#include <k.h>\n__global__ void k() {}");
  scratch.write("inc/k.h", "// first");
  const fs::path path = scratch.write("r.json", R"({"version": 1, "arch": "sm_90", "kernels": [
    {"file": "src/k.cu", "include_dirs": "inc", "entry": "k", "params": {"N": 1}}]})");
  const std::string by_hand = slurp(path);
  Config config = scratch.config();
  config.compile = CompileMode::off;
  config.record = path;
  const Engine engine(config);
  const auto source = [&] { return Source::from_file(scratch / "src/k.cu"); };
  const KernelOptions plain{.include_dirs = {scratch / "inc"}};
  KernelOptions flagged = plain;
  flagged.flags = {"-DX"};
  const auto use = [&](const char* entry, int n, const KernelOptions& options) {
    CHECK_ERROR(engine.kernel(source(), entry, {{"N", n}}, options).compile("90"), not_cached, "");
  };
  const auto edit = [&](const char* text) {
    const auto before = fs::last_write_time(scratch / "inc/k.h");
    fs::last_write_time(scratch.write("inc/k.h", text), before + std::chrono::seconds(1));
  };
  use("k", 1, plain);
  edit("// second");
  use("k", 1, plain);
  CHECK_EQ(slurp(path), by_hand);

  for (int n = 2; n <= 24; ++n) use("k", n, plain);
  use("other", 1, flagged);
  CHECK_FALSE(contains(slurp(path), "__global__"));
  edit("// third");
  Manifest expected = Manifest().add_arch("90").add_kernel(source(), "other", {{"N", 1}}, flagged);
  for (int n = 1; n <= 24; ++n) expected.add_kernel(source(), "k", {{"N", n}}, plain);
  CHECK_EQ(Manifest::from_file(path).to_json(), expected.to_json());
}

TEST_CASE("recording writes through a link and never opens a private manifest to others") {
  const Scratch scratch;
  const Umask mask(0);
  fs::create_symlink("out/r.json", scratch / "link.json");
  Environment recording{{"FUSEJIT_RECORD", "link.json"}, {"FUSEJIT_COMPILE", "off"}};
  CHECK_EQ(run_probe(scratch, {"miss=1,1"}, recording).err, "");
  with_mode(scratch / "out/r.json", 0600);
  with_mode(scratch / "out", 0700);
  recording["PROBE_FAULT"] = "spy";  // Prints a file's mode before and after it is given one.
  const std::string modes = run_probe(scratch, {"miss=2,20"}, recording).err;
  CHECK_HAS(modes, "mode 600");
  CHECK_EQ(replace_all(modes, "mode 600\n", ""), "");
  CHECK_EQ(mode_of(scratch / "out/r.json"), "600");
  CHECK(fs::is_symlink(scratch / "link.json"));
  CHECK_EQ(Manifest::from_file(scratch / "link.json").size(), 20);
}

}  // namespace fusejit::test
