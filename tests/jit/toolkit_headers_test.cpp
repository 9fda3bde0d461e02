// Headers that lie in the toolkit's folder, as a conda environment's own do.
#include "cache/disk_cache.hpp"
#include "deploy/pack.hpp"
#include "jit/toolchain.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test::toolkit_tests {
namespace {

/// The real NVRTC, beside a folder of headers that a test can edit.
struct Toolkit {
  Toolkit() {
    const Toolchain real = find_toolchain(Config::from_environment().nvrtc);
    config.nvrtc = copy_nvrtc(scratch / "env/lib");
    header("cuda_runtime_api.h", formatted("#define CUDART_VERSION {}\n", real.id.major * 1000));
    header("crt/mma.h", "");
    header("cuda/std/type_traits", "");
  }

  void header(const fs::path& name, const std::string& text) const {
    scratch.write("env/include" / name, text);
  }

  /// The kernel's parameter is of the type `Value`, so its symbol shows what it was built from.
  static std::string source(const std::string& include) {
    return formatted("#include {}\n__global__ void k(Value) {{}}", include);
  }

  std::string symbol(const std::string& include) const {
    return Engine(config).kernel(source(include), "k").compile("sm_90").symbol;
  }

  Scratch scratch;
  Config config = scratch.config();
};

}  // namespace

TEST_CASE_FIXTURE(Toolkit, "an edit in the toolkit's folder is never served old code") {
  header("cub/mine.cuh", "#include \"../deep/er.h\"");
  header("cuda_fp_nested.h", "#include <cub/mine.cuh>");
  header("cuda_fp_computed.h", "#define NAME <other.h>\n#include NAME");
  for (const auto& [include, edited] :
       {std::pair{"\"cuda_runtime_helpers.h\"", "cuda_runtime_helpers.h"},
        {"<math_constants.h>", "math_constants.h"},
        {"<cuda_fp_nested.h>", "deep/er.h"},
        {"<cuda_fp_computed.h>", "other.h"}}) {
    header(edited, "// Copyright NVIDIA\nusing Value = short;");
    const auto time = fs::last_write_time(scratch / "env/include" / edited);
    CHECK_EQ(symbol(include), "_Z1ks");
    header(edited, "// Copyright NVIDIA\nusing Value = float;");
    fs::last_write_time(scratch / "env/include" / edited, time);
    CHECK_EQ(symbol(include), "_Z1kf");
  }

  const Engine engine(config);
  engine.kernel(source("<cuda_fp_nested.h>"), "k").compile("sm_90");
  CHECK_EQ(engine.counters().disk_hits, 1);
}

TEST_CASE_FIXTURE(Toolkit, "a header that arrives in the toolkit's folder is noticed") {
  header("config.h", "using Value = int;");
  header("cub/a.h",
         "#if __has_include(<site.h>)\n#include <site.h>\n#else\n#include \"config.h\"\n#endif");
  CHECK_EQ(symbol("<cub/a.h>"), "_Z1ki");
  header("cub/config.h", "using Value = long;");
  CHECK_EQ(symbol("<cub/a.h>"), "_Z1kl");
  header("site.h", "using Value = short;");
  CHECK_EQ(symbol("<cub/a.h>"), "_Z1ks");
}

TEST_CASE_FIXTURE(Toolkit, "a running process sees an edit in the toolkit's folder") {
  const Engine engine(config);
  for (const auto& [type, lowered] :
       {std::pair{"int", "_Z1ki"}, {"int", "_Z1ki"}, {"long", "_Z1kl"}}) {
    header("cuda_fp_mine.h", formatted("using Value = {};", type));
    CHECK_EQ(engine.kernel(source("<cuda_fp_mine.h>"), "k").preload().symbol, lowered);
  }
  CHECK_EQ(engine.counters().memory_hits, 1);
  CHECK_EQ(engine.counters().compiles, 2);
}

TEST_CASE_FIXTURE(Toolkit, "a bundle serves other toolkits but not an edit of its own") {
  header("cuda_fp_mine.h", "using Value = int;");
  const Manifest manifest = Manifest().add_kernel(source("<cuda_fp_mine.h>"), "k");
  REQUIRE(pack(config, manifest, scratch / "k.fjb", {.archs = {"90"}}).failures.empty());
  config.bundles = {scratch / "k.fjb"};
  config.compile = CompileMode::off;
  CHECK_EQ(symbol("<cuda_fp_mine.h>"), "_Z1ki");

  header("cuda_fp_mine.h", "using Value = long;");
  CHECK_ERROR(symbol("<cuda_fp_mine.h>"), not_cached, "other headers");
  header("cuda_runtime_api.h",
         replace_all(slurp(scratch / "env/include/cuda_runtime_api.h"), "00\n", "90\n"));
  CHECK_EQ(symbol("<cuda_fp_mine.h>"), "_Z1ki");

  // What was merely cached is built again.
  config.bundles.clear();
  config.compile = CompileMode::on;
  CHECK_EQ(symbol("<cuda_fp_mine.h>"), "_Z1kl");
}

TEST_CASE_FIXTURE(Toolkit, "a build that lists no headers is made again if it may have read any") {
  header("cuda_fp16.h", "using Value = int;");
  const auto compiles = [&](const std::string& text, CompileMode mode) {
    Engine(config).kernel(text, "k").compile("sm_90");
    const DiskCache cache(config.cache_dir, config.cache_size);
    for (const StoredFile& file : cache.files()) {
      Entry entry = file.read();
      entry.binary.toolkit_headers.reset();
      cache.put(entry);
    }
    Config later = config;
    later.compile = mode;
    const Engine engine(later);
    for (int turn = 0; turn < 2; ++turn) engine.kernel(text, "k").compile("sm_90");
    return engine.counters().compiles;
  };
  CHECK_EQ(compiles(source("<cstdint>\nusing Value = int;"), CompileMode::on), 0);
  CHECK_EQ(compiles(source("<cuda_fp16.h>"), CompileMode::on), 1);
  CHECK_EQ(compiles(source("<cuda_fp16.h>"), CompileMode::off), 0);
  CHECK_EQ(compiles("#ifdef M_PI\n#endif\n__global__ void k() {}", CompileMode::on), 1);
  const std::string asks = "__global__ void k(float* p) { *p = isnan(*p); }";
  CHECK_EQ(compiles(asks, CompileMode::off), 0);
  CHECK_EQ(compiles(asks, CompileMode::on), 1);
}

}  // namespace fusejit::test::toolkit_tests
