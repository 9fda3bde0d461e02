// Running from bundles, and what a miss says.
#include "cache/bundle.hpp"
#include "tests/helpers.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test {
namespace {

constexpr const char* op = "rms_norm hidden=64 dtype=bf16 eps=1e-5";

struct Packed {
  Packed() {
    REQUIRE_EQ(run_cli(scratch, {"pack", "--op", op, "--arch", "80,90", "-o", "my model.fjb"},
                       {{"FUSEJIT_CACHE_SIZE", "0"}})
                   .code,
               0);
  }

  Result probe(const std::vector<std::string>& steps, const char* mode = "off") const {
    return run_probe(scratch, steps,
                     {{"FUSEJIT_BUNDLES", "my model.fjb"}, {"FUSEJIT_COMPILE", mode}});
  }

  /// Runs the command that a message ends with, as someone would paste it.
  int follow_advice(const std::string& message, Environment changes = {}) const {
    const std::string line = message.substr(message.rfind(": fusejit ") + 2);
    changes["PATH"] = (build_folder() / "..").string() + ":/bin";
    return Process({"sh", "-c", line}, sandbox(scratch, changes), scratch.path()).wait().code;
  }

  Scratch scratch;
  fs::path file = scratch / "my model.fjb";
};

}  // namespace

TEST_CASE_FIXTURE(Packed, "bundles load from a file or a folder or memory and write nothing") {
  const std::string bytes = slurp(file);
  for (const fs::path& path : {file, scratch.path(), fs::path()}) {
    Config config = scratch.config();
    if (!path.empty()) config.bundles = {path};
    Engine engine(config);
    if (path.empty()) engine.add_bundle(std::as_bytes(std::span(bytes)));
    preload(engine, Manifest::from_file(file));
    CHECK_EQ(engine.counters().bundle_hits, 2);
    CHECK_EQ(engine.counters().compiles, 0);
  }
  CHECK_FALSE(fs::exists(scratch / "cache"));
  CHECK_ERROR(Engine().add_bundle(std::as_bytes(std::span(bytes).first(100))), format, "in memory");
}

TEST_CASE_FIXTURE(Packed,
                  "Engines share a bundle's descriptor, and each keeps the file that it opened") {
  const auto descriptors = [] { return list_folder("/proc/self/fd").size(); };
  const std::size_t before = descriptors();
  fs::create_symlink(file, scratch / "link");
  const Config config{
      .cache_size = 0, .bundles = {file, scratch / "link"}, .compile = CompileMode::off};
  std::vector<Engine> engines;
  for (int i = 0; i < 5; ++i) engines.emplace_back(config);
  CHECK_EQ(descriptors(), before + 1);

  fs::rename(scratch.write("new", Bundle::encode({}, "", "")), file);
  CHECK_ERROR(preload(Engine(config), Manifest().add_op(op)), not_cached);
  CHECK_NOTHROW(preload(engines[4], Manifest().add_op(op)));
  engines.clear();
  CHECK_EQ(descriptors(), before);
}

TEST_CASE_FIXTURE(Packed, "a bundle's sm_80 cubin serves sm_86 and sm_89 and no other major") {
  const char* source = "__global__ void k() {}";
  scratch.write("k.json", Manifest().add_kernel(source, "k").add_arch("80").to_json());
  REQUIRE_EQ(
      run_cli(scratch, {"pack", "k.json", "-o", "k.fjb"}, {{"FUSEJIT_CACHE_SIZE", "0"}}).code, 0);
  Config config = scratch.config();
  config.bundles = {scratch.path()};
  const Engine engine(config);
  engine.kernel(source, "k").launch({.device = 2});
  CHECK_EQ(stand_in::last_launch().arch, 80);
  engine.kernel(source, "k").compile("sm_89");
  preload(engine, Manifest().add_op(op), 2);
  CHECK_EQ(engine.counters().compiles, 0);

  config.compile = CompileMode::off;
  CHECK_ERROR(Engine(config).kernel(source, "k").launch({}), not_cached, "needs sm_90, has sm_80",
              "FUSEJIT_RECORD");
}

TEST_CASE_FIXTURE(Packed, "a miss names the nearest kernel and a command that adds it") {
  const Result miss = probe({"launch=72"});
  CHECK_EQ(miss.code, 1);
  CHECK_HAS(miss.err, "compiling is off", "rms_norm hidden=72",
            "nearest available is rms_norm hidden=64", "param hidden: needs 72, has 64");
  CHECK_FALSE(contains(miss.err, "arch: needs"));
  CHECK_EQ(follow_advice(miss.err, {{"FUSEJIT_CACHE_SIZE", "0"}, {"FUSEJIT_COMPILE", "off"}}), 0);
  CHECK_HAS(probe({"launch=72", "launch=64"}).out, "bundle_hits=2");
  CHECK_EQ(Bundle(file).size(), 8);

  const Result warned = probe({"launch=80"}, "warn");
  CHECK_HAS(warned.err, "warning", "needs 80");
  CHECK_HAS(warned.out, "compiles=1");

  const Environment off{{"FUSEJIT_COMPILE", "off"}};
  CHECK_EQ(follow_advice(run_probe(scratch, {"launch=88"}, off).err, off), 0);
  CHECK_HAS(run_probe(scratch, {"launch=88"}, off).out, "disk_hits=1");
}

TEST_CASE_FIXTURE(Packed, "a damaged bundle costs a warning and a compile") {
  const std::string good = slurp(file);
  for (const std::string& bad : {good.substr(0, good.size() - 1), std::string(good.size(), '\0'),
                                 replace_all(good, "\177ELF", "\177ELG")}) {
    scratch.write(file, bad);
    CHECK_HAS(probe({"launch=64"}).err, "my model.fjb", "compiling is off");
    const Result result = probe({"launch=64", "launch-unaligned=64"}, "on");
    CHECK_HAS(result.out, "compiles=2");
    CHECK_EQ(split(result.err, "\n").size(), 1);
    const Result verified = run_cli(scratch, {"bundle", "verify", file});
    CHECK_EQ(verified.code, 1);
    CHECK_HAS(verified.out, "damaged");
    CHECK_EQ(run_cli(scratch, {"doctor"}, {{"FUSEJIT_BUNDLES", file}}).code, 1);
    fs::remove_all(scratch / "cache");
  }
}

TEST_CASE_FIXTURE(Packed, "a driver older than the bundle's compiler is told so") {
  const Environment old{
      {"STAND_IN_CUDA_VERSION", "11080"}, {"FUSEJIT_BUNDLES", file}, {"FUSEJIT_COMPILE", "off"}};
  CHECK_EQ(run_cli(scratch, {"warm", "--check", file}).code, 0);
  CHECK_HAS(run_cli(scratch, {"warm", "--check", file}, old).out, "unusable here", "4 missing");
  CHECK_HAS(run_cli(scratch, {"doctor"}, old).out, "newer than the driver");
  CHECK_HAS(run_probe(scratch, {"launch=64"}, old).err, "built by NVRTC 1", "build with NVRTC 11");
}

TEST_CASE_FIXTURE(Packed, "adding to a bundle keeps the builds that older drivers need") {
  const Bundle bundle(file);
  std::vector<std::string> entries;
  for (std::size_t i = 0; i < bundle.size(); ++i) {
    Entry entry = bundle.entry(bundle.row(i));
    entry.binary.compiler.major = 11;
    entries.push_back(entry.encode());
  }
  scratch.write(file, Bundle::encode(entries, bundle.manifest(), bundle.writer()));
  CHECK_HAS(
      run_cli(scratch, {"pack", file, "--op", "rms_norm hidden=8 dtype=fp16", "-o", file}).err,
      "4 kernels will need a newer driver");
  CHECK_HAS(run_probe(scratch, {"launch=64"},
                      {{"STAND_IN_CUDA_VERSION", "11080"}, {"FUSEJIT_BUNDLES", file}})
                .out,
            "bundle_hits=1");
}

TEST_CASE_FIXTURE(Packed, "a stale bundle opens and says once how to rebuild it") {
  const std::string fresh = slurp(file);
  const Bundle bundle(fresh, "");
  std::vector<std::string> entries;
  for (std::size_t i = 0; i < bundle.size(); ++i) {
    Entry entry = bundle.entry(bundle.row(i));
    std::vector<Field> fields = entry.key.fields();
    fields.back().value = std::string(64, '0');
    entry.key = Key(fields);
    entries.push_back(entry.encode());
  }
  scratch.write(file, Bundle::encode(entries, bundle.manifest(), "fusejit 0.0.1"));

  const Engine engine({.cache_size = 0, .bundles = {file}, .compile = CompileMode::off});
  const auto miss = [&](const char* wanted) -> std::string {
    try {
      preload(engine, Manifest().add_op(wanted));
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  const std::string same = miss(op), other = miss("rms_norm hidden=32 dtype=bf16 eps=1e-5");
  for (const std::string& message : {same, other}) {
    CHECK_HAS(message, "packed by fusejit 0.0.1", "another version", "To rebuild it: fusejit pack");
    CHECK_EQ(message.find("    file "), std::string::npos);
  }
  CHECK_EQ(same.find("--op"), std::string::npos);
  CHECK_HAS(other, "param hidden: needs 32, has 64", "--op");

  const Result result = probe({"launch=64", "launch-unaligned=64"}, "on");
  CHECK_HAS(result.out, "compiles=2");
  CHECK_HAS(result.err, "packed by fusejit 0.0.1");
  CHECK_EQ(split(result.err, "\n").size(), 1);
  CHECK_HAS(run_cli(scratch, {"bundle", "verify", file}).out, "intact", "stale");
  CHECK_EQ(follow_advice(result.err), 0);
  CHECK(slurp(file) == fresh);
}

}  // namespace fusejit::test
