#include <nlohmann/json.hpp>

#include "cache/disk_cache.hpp"
#include "tests/cache/samples.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;

/// Twenty entries. Number N was last used N days ago, and the odd ones are for sm_80.
struct Filled {
  Filled() {
    for (int i = 0; i < 20; ++i) {
      Entry entry = sample_entry(i, 100 + static_cast<std::size_t>(i));
      std::vector<Field> fields = entry.key.fields();
      if (i % 2 == 1) fields[2].value = "sm_80";
      entry.key = Key(fields);
      cache.put(entry);
      ids.push_back(hex(entry.key.id()));
      fs::last_write_time(cache.files(entry.key.id())[0].path,
                          fs::file_time_type::clock::now() - i * 24h - 1min);
    }
  }

  Result run(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), "cache");
    return run_cli(scratch, arguments);
  }

  json report(std::vector<std::string> arguments) const {
    arguments.emplace_back("--json");
    return json::parse(run(arguments).out);
  }

  std::string listed(std::vector<std::string> options = {}) const {
    options.insert(options.begin(), "ls");
    std::vector<std::string> numbers;
    const json listing = report(options);
    for (const json& kernel : listing.at("kernels"))
      numbers.push_back(kernel.at("params").at("N").dump());
    return join(numbers, " ");
  }

  Scratch scratch;
  DiskCache cache{scratch / "cache", 1 << 30};
  std::vector<std::string> ids;
};

}  // namespace

TEST_CASE_FIXTURE(Filled, "cache ls filters and sorts and is not a use") {
  CHECK_HAS(run({"ls"}).out, "REGS", ids[3].substr(0, 12), "sm_80", "3 days ago", "N=3");
  CHECK_EQ(listed({"--arch", "8.0"}), "1 3 5 7 9 11 13 15 17 19");
  CHECK_EQ(listed({"--param", "N=1e1", "--op", "sample"}), "10");
  CHECK_EQ(listed({"--op", "other"}), "");
  CHECK(listed({"--sort", "size"}).starts_with("19 18 17"));
  CHECK(listed({"--sort", "registers", "-r"}).starts_with("0 1 2"));
  CHECK(listed({"--sort", "used"}).starts_with("0 1 2"));
  CHECK_HAS(run({"ls", "--sort", "sise"}).err, "did you mean 'size'");

  const json stats = report({"stats"});
  CHECK_EQ(stats.at("kernel_count"), 20);
  CHECK_EQ(stats.at("by_arch").at("sm_80"), 10);
  CHECK_EQ(stats.at("disk_bytes"), 20 * 8192);
  CHECK_HAS(run({"stats"}).out, "160.0 KiB of 1.0 GiB", "NVRTC 13.0");
}

TEST_CASE_FIXTURE(Filled, "cache show and diff take unique prefixes") {
  CHECK_HAS(run({"show", ids[4].substr(0, 6)}).out, ids[4], "param N", "NVRTC 13.0", "14 registers",
            "warning");
  CHECK_HAS(run({"show", ids[4], "--source"}).out, "sample.cu", "\ntext\n");
  CHECK_EQ(report({"show", ids[4], "--source", "--cubin", "k.cubin"}).at("sources").at("sample.cu"),
           "text");
  CHECK_EQ(slurp(scratch / "k.cubin"), std::string(104, '\4'));
  CHECK_EQ(run({"show", ids[4], "--cubin", scratch.write("notes.txt", "mine")}).code, 2);

  Entry other = sample_entry(4);
  other.binary.compiler = {12, 4, "ffff", 0};
  cache.put(other);
  CHECK_HAS(run({"show", ids[4]}).out, "also built by");
  CHECK_EQ(report({"show", ids[4], "--compiler", "13.0"}).at("compiler"), "NVRTC 13.0");

  CHECK_EQ(report({"diff", ids[1], ids[2]}).at("differences").dump(),
           R"([{"a":"sm_80","b":"sm_90","field":"arch"},{"a":"1","b":"2","field":"param N"}])");
  CHECK_HAS(run({"diff", ids[1], ids[1]}).out, "the same");

  std::ranges::sort(ids);
  const auto twins =
      std::ranges::adjacent_find(ids, {}, [](const std::string& id) { return id[0]; });
  CHECK_HAS(run({"show", twins->substr(0, 1)}).err, "give more digits");
  CHECK_EQ(run({"show", "0123456789"}).code, 1);
  CHECK_EQ(run({"show", "../x"}).code, 2);
}

TEST_CASE_FIXTURE(Filled, "cache prune goes by age and architecture and size") {
  CHECK_EQ(run({"prune"}).code, 2);
  CHECK_HAS(run({"prune", "--older-than", "30"}).err, "not a length of time");
  CHECK_HAS(run({"prune", "--older-than", "6M"}).err, "not a length of time");
  CHECK_EQ(run({"prune", "--max-size", ""}).code, 2);
  CHECK_HAS(run({"prune", "--older-than", "2w", "--dry-run"}).out, "would remove 6 kernels",
            ids[14].substr(0, 12));
  CHECK_EQ(report({"clear", "-n"}).at("removed_count"), 20);
  CHECK_EQ(cache.files().size(), 20);

  CHECK_EQ(report({"prune", "--older-than", "10 days", "--arch", "sm_90"}).at("removed_count"), 5);
  CHECK_EQ(report({"prune", "--max-size", "64K"}).at("removed_count"), 7);
  CHECK_EQ(listed({"--sort", "used"}), "0 1 2 3 4 5 6 7");
  run({"prune", "--arch", "80"});
  CHECK_EQ(listed(), "0 2 4 6");
  CHECK_EQ(cache.usage(), 4 * 8192);
}

TEST_CASE_FIXTURE(Filled, "cache prune of one architecture goes on until the whole cache fits") {
  CHECK_EQ(report({"prune", "--arch", "80", "--max-size", "128K"}).at("removed_count"), 4);
  CHECK_EQ(listed({"--sort", "used"}), "0 1 2 3 4 5 6 7 8 9 10 11 12 14 16 18");
}

TEST_CASE_FIXTURE(Filled, "cache verify reports damage and repairs it") {
  CHECK_EQ(run({"verify"}).code, 0);
  const auto files = cache.files();
  scratch.write(files[0].path, "junk");
  scratch.write(files[1].path, slurp(files[2].path));
  scratch.write("cache/kernels-v1/work/.fusejit-0123456789abcdef.tmp", "half");
  const Result found = run({"verify"});
  CHECK_EQ(found.code, 1);
  CHECK_HAS(found.out, files[0].path, "another kernel", "18 intact, 2 damaged, 1 leftover file");
  CHECK_HAS(run({"ls"}).err, "2 damaged files");
  CHECK_EQ(run({"verify", "--repair"}).code, 0);
  CHECK_HAS(run({"verify"}).out, "18 intact, 0 damaged, 0 leftover");
}

TEST_CASE_FIXTURE(Filled, "a kernel's folder that a kill left empty is removed") {
  const fs::path file = cache.files()[0].path;
  fs::remove(file);
  CHECK_EQ(run({"prune", "--max-size", "1G"}).code, 0);
  CHECK_FALSE(fs::exists(file.parent_path()));
}

TEST_CASE_FIXTURE(Filled, "nothing but fusejit's own files is ever deleted") {
  const fs::path folder = cache.files()[0].path.parent_path();
  const std::string id(64, 'a');
  std::vector<fs::path> theirs;
  for (const fs::path& name : std::vector<fs::path>{
           "cache/thesis.fjk", "cache/aa/" + id + "/0123456789abcdef.fjk",
           "cache/kernels-v1/notes.txt", "cache/kernels-v1/work/a.lock",
           "cache/kernels-v1/work/draft.1.tmp", folder / "mine.fjk",
           folder / "0123456789abcdef.fjk.bak", "elsewhere/0123456789abcdef.fjk"}) {
    theirs.push_back(scratch.write(name, "precious"));
  }
  fs::create_directories(scratch / "cache/kernels-v1/aa");
  fs::create_directory_symlink(scratch / "elsewhere", scratch / "cache/kernels-v1/aa" / id);
  fs::create_symlink(theirs[0], folder / "0123456789abcdef.fjk");
  for (const auto& command : std::vector<std::vector<std::string>>{
           {"verify", "--repair"}, {"prune", "--max-size", "9k"}, {"clear"}}) {
    CHECK_EQ(run(command).code, 0);
  }
  CHECK(cache.files().empty());
  for (const fs::path& path : theirs) CHECK_EQ(slurp(path), "precious");
}

TEST_CASE("cache commands create nothing where there is no cache") {
  const Scratch scratch;
  for (const char* command : {"ls", "stats", "verify", "clear"})
    CHECK_EQ(run_cli(scratch, {"cache", command, "--json"}).code, 0);
  CHECK(list_folder(scratch.path()).empty());
}

TEST_CASE("processes carry on while the cache is pruned and cleared") {
  const Scratch scratch;
  std::atomic<int> running = 2, removals = 0;
  in_threads(4, [&](int thread) {
    if (thread < 2) {
      const Result result = run_probe(scratch, {"churn=24"});
      CHECK_EQ(result.code, 0);
      CHECK_EQ(result.err, "");
      CHECK_HAS(result.out, "libcuda");
      --running;
    }
    while (thread >= 2 && running > 0) {
      const Result result = thread == 2 ? run_cli(scratch, {"cache", "clear"})
                                        : run_cli(scratch, {"cache", "prune", "--max-size", "40k"});
      CHECK_EQ(result.code, 0);
      CHECK_EQ(result.err, "");
      ++removals;
    }
  });
  CHECK_GT(removals.load(), 0);
  CHECK_EQ(run_cli(scratch, {"cache", "verify"}).code, 0);
}

TEST_CASE("ops lists each parameter with its default") {
  const Scratch scratch;
  CHECK_HAS(run_cli(scratch, {"ops"}).out, "rms_norm: out =", "(required)", "1e-6", "as dtype");
  const json ops = json::parse(run_cli(scratch, {"ops", "--json"}).out).at("ops");
  std::map<std::string, json> params;
  for (const json& op : ops) {
    for (const json& param : op.at("params")) params.try_emplace(param.at("name"), param);
  }
  CHECK_EQ(params.at("hidden").at("required"), true);
  CHECK(params.at("hidden").at("default").is_null());
  CHECK_EQ(params.at("eps").at("default"), 1e-6);
  CHECK_EQ(params.at("weight").at("default"), true);
  CHECK_EQ(params.at("weight_dtype").at("default_from"), "dtype");
  CHECK_EQ(params.at("activation").at("default"), "silu");
  CHECK_EQ(params.at("activation").at("choices").size(), 5);
  CHECK_HAS(run_cli(scratch, {"ops", "rms"}).err, "did you mean 'rms_norm'");
}

}  // namespace fusejit::test
