#include <list>

#include <nlohmann/json.hpp>

#include "cache/bundle.hpp"
#include "deploy/bundle_output.hpp"
#include "tests/cache/samples.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

using nlohmann::json;

void write_project(const Scratch& scratch) {
  scratch.write("in/k.cu",
                "#include \"k.h\"\nnamespace { __device__ int n; }\n__global__ void k(T* p) { int "
                "unused; *p = T(N + n++); }");
  scratch.write("in/k.h", "#include <cassert>");
  scratch.write(
      "in/m.json",
      R"({"version": 1, "arch": [80, 90], "ops": [{"op": "rms_norm", "hidden": 64, "dtype": "bf16"}],
      "kernels": [{"file": "k.cu", "entry": "k", "params": {"T": "bf16", "N": [1, 2]}}]})");
}

}  // namespace

TEST_CASE("pack gives the same bytes from any place and cache and number of workers") {
  const Scratch first, second;
  write_project(first);
  write_project(second);
  const json report = json::parse(
      run_cli(first, {"pack", "in/m.json", "-o", "m.fjb", "-j", "4", "--json", "--depfile", "m.d"})
          .out);
  const std::string bytes = slurp(first / "m.fjb");
  CHECK_EQ(report.at("compiled"), 8);
  CHECK_EQ(report.at("bytes"), bytes.size());
  CHECK_HAS(slurp(first / "m.d"), "m.fjb:", "in/m.json", "in/k.cu", "in/k.h");
  CHECK_HAS(run_cli(first, {"pack", "in/m.json", "-o", "m.fjb"}).out,
            "0 compiled, 8 already cached");
  CHECK(slurp(first / "m.fjb") == bytes);

  // Another compiler's builds in the cache do not get in.
  run_cli(second, {"warm", "in/m.json"}, {{"FUSEJIT_NVRTC", copy_nvrtc(second / "nvrtc", true)}});
  CHECK_HAS(run_cli(second, {"pack", second / "in/m.json", "--arch", "90", "--arch", "8.0", "-o",
                             "x.fjb", "-j1"})
                .out,
            "8 compiled");
  CHECK(slurp(second / "x.fjb") == bytes);

  // A bundle rebuilds itself, without the sources.
  fs::remove_all(first / "in");
  CHECK_HAS(run_cli(first, {"warm", "m.fjb"}, {{"FUSEJIT_CACHE_DIR", first / "new"}}).out,
            "8 compiled");
  CHECK_EQ(run_cli(first, {"pack", "m.fjb", "-o", "again.fjb"},
                   {{"FUSEJIT_CACHE_SIZE", "0"}, {"FUSEJIT_NVRTC", "/none"}})
               .code,
           0);
  CHECK(slurp(first / "again.fjb") == bytes);
}

TEST_CASE("a pack that fails leaves its output as it was") {
  const Scratch scratch;
  write_project(scratch);
  const std::string manifest = slurp(scratch / "in/m.json");
  CHECK_HAS(run_cli(scratch, {"pack", "in/m.json", "-o", "in/m.json"}).err, "is not a bundle");
  for (const char* depfile : {"in/m.json", "in/k.h", "./m.fjb"}) {
    CHECK_HAS(run_cli(scratch, {"pack", "in/m.json", "-o", "m.fjb", "--depfile", depfile}).err,
              "would overwrite");
  }
  CHECK_EQ(slurp(scratch / "in/m.json"), manifest);
  CHECK_EQ(run_cli(scratch, {"pack", "in/m.json", "-o", "no/m.fjb"}).code, 2);
  CHECK_EQ(run_cli(scratch, {"pack", "absent.json", "-o", "m.fjb"}).code, 2);

  scratch.write("m.fjb", "old");
  scratch.write("in/k.h", "#error no");
  const Result result = run_cli(scratch, {"pack", "in/m.json", "-o", "m.fjb"});
  CHECK_EQ(result.code, 1);
  CHECK_HAS(result.out, "4 failed; m.fjb was not written");
  CHECK_EQ(slurp(scratch / "m.fjb"), "old");
}

TEST_CASE("additions to one bundle at once all land, by whichever path") {
  const Scratch scratch;
  const auto op = [](int width) { return formatted("rms_norm hidden={} dtype=bf16", width); };
  run_cli(scratch, {"pack", "--op", op(8), "--arch", "90", "-o", "a.fjb"});
  run_cli(scratch, {"pack", "--op", op(16), "--arch", "90", "-o", "b.fjb"});
  fs::create_directory_symlink(".", scratch / "here");
  const std::string command = build_folder() / "../fusejit";
  std::list<Process> writers;
  const auto start = [&](const std::vector<std::string>& words) {
    writers.emplace_back(words, sandbox(scratch), scratch.path());
  };
  start({command, "pack", "a.fjb", "--op", op(24), "-o", "a.fjb"});
  start({command, "pack", "./a.fjb", "--op", op(32), "-o", "here/a.fjb"});
  start({command, "bundle", "merge", "a.fjb", "b.fjb", "-o", scratch / "a.fjb"});
  for (Process& writer : writers) CHECK_EQ(writer.wait().code, 0);
  CHECK_EQ(Manifest::from_file(scratch / "a.fjb").size(), 4);
  CHECK_EQ(Bundle(scratch / "a.fjb").size(), 8);
}

TEST_CASE("a bundle's writers share one lock through links, and leave none behind") {
  const Scratch scratch;
  const fs::path bundle = scratch.write("store/a.fjb", "old");
  fs::create_symlink(bundle, scratch / "link.fjb");
  scratch.write("store/.fusejit-pack-0123456789abcdef.lock", "");
  const auto locks_for = [&](const fs::path& path) {
    const BundleOutput output(path);
    std::vector<fs::path> locks = scratch.files("", ".lock");
    CHECK(is_locked(locks.at(0)));
    return locks;
  };
  CHECK(locks_for(bundle) == locks_for(scratch / "link.fjb"));
  CHECK(scratch.files("", ".lock").empty());

  const BundleOutput output(bundle);
  scratch.write(bundle, "from a writer that took no turn");
  CHECK_ERROR(output.write({}, Manifest(), ""), io, "another process changed");
  CHECK_EQ(slurp(bundle), "from a writer that took no turn");
}

TEST_CASE("an output whose folder is missing says so, also through a link") {
  const Scratch scratch;
  const fs::path target = scratch / "absent/a.fjb", link = scratch / "link.fjb";
  fs::create_symlink("absent/a.fjb", link);
  for (const fs::path& path : {target, link}) {
    const std::string message = target.string() + ": its folder does not exist";
    CHECK_ERROR(BundleOutput{path}, invalid_argument, message);
    CHECK_ERROR(save_file(path, "", Durability::none), io, message);
  }
}

TEST_CASE("bundles are listed and merged and extracted") {
  const Scratch scratch;
  write_project(scratch);
  for (const std::string arch : {"80", "90", "80,90"})
    run_cli(scratch, {"pack", "in/m.json", "--arch", arch, "-o", arch + ".fjb"});
  CHECK_HAS(run_cli(scratch, {"bundle", "merge", "90.fjb", "80.fjb", "90.fjb", "-o", "90.fjb"}).out,
            "8 kernels");
  CHECK(slurp(scratch / "90.fjb") == slurp(scratch / "80,90.fjb"));
  CHECK_EQ(json::parse(run_cli(scratch, {"bundle", "verify", "80.fjb", "90.fjb", "--json"}).out)
               .at("ok"),
           true);
  CHECK_EQ(
      json::parse(
          run_cli(scratch, {"bundle", "ls", "90.fjb", "--op", "k", "--arch", "80", "--json"}).out)
          .at("kernels")
          .size(),
      2);
  CHECK_HAS(run_cli(scratch, {"bundle", "ls", "90.fjb"}).out, "rms_norm", "N=2 T=bf16");
  CHECK_HAS(run_cli(scratch, {"bundle", "ls", "in/m.json"}).err, "it is not a bundle");
  CHECK_HAS(run_cli(scratch, {"doctor"}, {{"FUSEJIT_BUNDLES", "80.fjb"}}).out,
            "4 kernels for sm_80", "nothing for GPU 0", "--arch sm_90");

  for (int again = 0; again < 2; ++again)
    CHECK_EQ(run_cli(scratch, {"bundle", "extract", "90.fjb", "-o", "out"}).code, 0);
  CHECK_EQ(scratch.files("out", ".cubin").size(), 8);
  for (const fs::path& cubin : scratch.files("out", ".cubin"))
    CHECK(slurp(cubin).starts_with("\177ELF"));
  run_cli(scratch, {"pack", "out/manifest.json", "-o", "again.fjb"});
  CHECK(slurp(scratch / "again.fjb") == slurp(scratch / "90.fjb"));
  CHECK_HAS(run_cli(scratch, {"bundle", "extract", "80.fjb", "-o", "out"}).err,
            "manifest.json exists");
}

TEST_CASE("names in a bundle never become paths outside the folder") {
  const Scratch scratch;
  std::vector<std::string> entries;
  for (const std::string& name :
       {std::string("/../../escape"), (scratch / "escape").string(), std::string(".."),
        std::string(999, 'x'), std::string("\033[2J")}) {
    Entry entry = sample_entry(1);
    entry.key = Key({{"name", name}, {"arch", name}});
    entries.push_back(entry.encode());
  }
  scratch.write("b.fjb", Bundle::encode(entries, "{}", ""));
  CHECK_EQ(run_cli(scratch, {"bundle", "extract", "b.fjb", "-o", "a/b/out"}).code, 0);
  CHECK_EQ(list_folder(scratch / "a/b/out").size(), 6);
  CHECK_EQ(scratch.files("").size(), 7);
  const std::string listing = run_cli(scratch, {"bundle", "ls", "b.fjb"}).out;
  CHECK_HAS(listing, "[2J");
  CHECK_FALSE(contains(listing, "\033"));

  fs::create_directory(scratch / "linked");
  fs::create_symlink("../victim", scratch / "linked/manifest.json");
  CHECK_EQ(run_cli(scratch, {"bundle", "extract", "b.fjb", "-o", "linked"}).code, 2);
  CHECK_FALSE(fs::exists(scratch / "victim"));
}

}  // namespace fusejit::test
