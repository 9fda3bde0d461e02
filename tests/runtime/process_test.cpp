// Whole processes that use the shared library: tests/probe, against the stand-in driver.
#include <csignal>
#include <list>
#include <thread>

#include "jit/toolchain.hpp"
#include "tests/helpers.hpp"
#include "tests/runner.hpp"

namespace fusejit::test {
namespace {

std::string probe() { return build_folder() / "probe"; }

void check_clean(const Result& result, const std::string& expected) {
  CHECK_EQ(result.code, 0);
  CHECK_EQ(result.err, "");
  CHECK_HAS(result.out, expected);
}

void check_one_warning(const Result& result, const std::string& expected,
                       const std::string& warning) {
  CHECK_EQ(result.code, 0);
  CHECK_EQ(split(result.err, "\n").size(), 1);
  CHECK_HAS(result.err, "warning", warning);
  CHECK_HAS(result.out, expected);
}

/// Starts 16 processes of 4 threads on one key, and returns how many compiled.
int stampede(const Scratch& scratch, const std::string& fault) {
  std::list<Process> processes;
  for (int i = 0; i < 16; ++i) {
    processes.emplace_back(
        std::vector{probe(), std::string("launch-in-threads=64")},
        sandbox(scratch, {{"PROBE_FAULT", fault}, {"FUSEJIT_LOCK_TIMEOUT", "2m"}}));
  }
  int compiles = 0;
  for (Process& process : processes) {
    const Result result = process.wait();
    check_clean(result, "compiles=");
    compiles += contains(result.out, "compiles=0") ? 0 : 1;
  }
  CHECK_EQ(scratch.files("cache", ".fjk").size(), 1);
  CHECK(scratch.files("cache/kernels-v1/work").empty());
  return compiles;
}

}  // namespace

TEST_CASE("a second process starts from the cache without loading NVRTC") {
  const Scratch scratch;
  const Result idle = run_probe(scratch, {});
  check_clean(idle, "compiles=0");
  CHECK_FALSE(contains(idle.out, "loaded"));
  check_clean(run_probe(scratch, {"launch=64"}), "libnvrtc");
  const Result second = run_probe(scratch, {"launch=64"});
  check_clean(second, "compiles=0 disk_hits=1");
  CHECK_FALSE(contains(second.out, "libnvrtc"));
}

TEST_CASE("settings come from the environment and bad ones are named") {
  const Scratch scratch;
  CHECK_HAS(run_probe(scratch, {"launch=64"}, {{"FUSEJIT_LOG", "info"}}).err,
            "fusejit: info: compiled rms_norm");
  CHECK_HAS(run_probe(scratch, {"launch=64"}, {{"FUSEJIT_LOG", "loud"}}).err,
            "FUSEJIT_LOG is 'loud'");
  CHECK_HAS(run_probe(scratch, {}, {{"FUSEJIT_CACHE_SIZE", "big"}}).err,
            "FUSEJIT_CACHE_SIZE: 'big' is not a size");
  CHECK_HAS(run_probe(scratch, {}, {{"FUSEJIT_COMPILE", "of"}}).err, "FUSEJIT_COMPILE",
            "did you mean");
  check_clean(run_probe(scratch, {"launch=64"}, {{"FUSEJIT_CACHE_SIZE", "0"}}), "compiles=1");
  for (const char* variable : {"XDG_CACHE_HOME", "HOME"}) {
    Environment environment{{variable, scratch / variable}, {"FUSEJIT_CACHE_DIR", ""}};
    environment.try_emplace("XDG_CACHE_HOME", "");
    run_probe(scratch, {"launch=64"}, environment);
  }
  CHECK_EQ(scratch.files("XDG_CACHE_HOME/fusejit", ".fjk").size(), 1);
  CHECK_EQ(scratch.files("HOME/.cache/fusejit", ".fjk").size(), 1);
}

TEST_CASE("a waiter outlives a compiler that is killed or stopped") {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const Scratch scratch;
    const Process holder({probe(), "slow"}, sandbox(scratch));
    wait_for([&] { return !scratch.files("cache", ".lock").empty(); });
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    holder.signal(SIGSTOP);
    Process waiter(
        {probe(), "slow"},
        sandbox(scratch, {{"FUSEJIT_LOCK_TIMEOUT", signal == SIGKILL ? "10m" : "300ms"}}));
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    holder.signal(signal);
    check_clean(waiter.wait(), "compiles=1");
    CHECK_EQ(scratch.files("cache", ".lock").size(), signal == SIGKILL ? 0 : 1);
  }
}

TEST_CASE("16 processes of 4 threads compile one key once") {
  CHECK_EQ(stampede(Scratch(), ""), 1);
}

TEST_CASE("a file system that loses what was just written fails no call") {
  for (const char* fault : {"stale", "vanishing", "busy"}) {
    const Scratch scratch;
    check_one_warning(
        run_probe(scratch, {"launch=8", "launch=16", "launch=8"}, {{"PROBE_FAULT", fault}}),
        "compiles=2", "cannot write");
    CHECK(scratch.files("cache").empty());
  }
  const Scratch scratch;
  check_clean(run_probe(scratch, {"launch=8"}, {{"PROBE_FAULT", "stale-reads"}}), "compiles=1");
  check_one_warning(run_probe(scratch, {"launch=8"}, {{"PROBE_FAULT", "stale-reads"}}),
                    "compiles=1", "Stale");
}

TEST_CASE("locks that fail or exclude nobody cost only duplicate work") {
  for (const char* fault : {"no-locks", "useless-locks"}) {
    const Scratch scratch;
    CHECK_GE(stampede(scratch, fault), 1);
    check_clean(run_probe(scratch, {"launch=64"}), "compiles=0");
  }
}

TEST_CASE("a file system whose locks are mandatory stores and serves kernels") {
  const Scratch scratch;
  const Environment smb{{"PROBE_FAULT", "mandatory-locks"}, {"FUSEJIT_RECORD", "r.json"}};
  check_clean(run_probe(scratch, {"launch=8"}, smb), "compiles=1");
  check_clean(run_probe(scratch, {"launch=8"}, smb), "compiles=0 disk_hits=1");
  CHECK_EQ(Manifest::from_file(scratch / "r.json").size(), 1);
}

TEST_CASE("a write error that is reported only on closing replaces no file") {
  const Scratch scratch;
  const std::string before = R"({"version": 1})";
  scratch.write("r.json", before);
  const Result result = run_probe(scratch, {"launch=8"},
                                  {{"PROBE_FAULT", "late-errors"}, {"FUSEJIT_RECORD", "r.json"}});
  CHECK_HAS(result.err, "not kept on disk", "cannot record", "quota");
  CHECK_EQ(slurp(scratch / "r.json"), before);
  CHECK_EQ(scratch.files("").size(), 1);
}

TEST_CASE("a warmed cache serves another install and place and compiler") {
  const Scratch scratch;
  scratch.write("here/k.cu", "#include \"k.h\"");
  scratch.write("here/k.h", "__global__ void k(T*) {}");
  const Result warmed = run_probe(scratch, {"warm=64"});
  check_clean(warmed, "compiles=2");
  CHECK_FALSE(contains(warmed.out, "libcuda"));
  check_clean(run_probe(scratch, {"file=here/k.cu"}), "compiles=1");

  fs::rename(scratch / "here", scratch / "there");
  fs::rename(scratch / "cache", scratch / "moved");
  fs::create_directories(scratch / "install/bin");
  fs::copy(probe(), scratch / "install/bin");
  for (const std::string& name : list_folder(build_folder() / "..")) {
    if (name.starts_with("libfusejit.so"))
      fs::copy(build_folder() / ".." / name, scratch / "install");
  }
  const fs::path other = copy_nvrtc(scratch / "nvrtc", true);
  const Toolchain real = find_toolchain(Config::from_environment().nvrtc);
  fs::create_directory_symlink(real.include_dirs.at(0), scratch / "include");
  const auto run = [&](Environment changes) {
    changes.insert({{"FUSEJIT_CACHE_DIR", scratch / "moved"}, {"HOME", scratch / "there"}});
    return Process({scratch / "install/bin/probe", "launch=64", "launch-unaligned=64", "file=k.cu"},
                   sandbox(scratch, changes), scratch / "there")
        .wait();
  };
  check_clean(run({{"FUSEJIT_NVRTC", other}}), "compiles=0 disk_hits=3");
  check_clean(run({{"FUSEJIT_NVRTC", scratch / "none"}}), "compiles=0 disk_hits=3");
  check_clean(run({{"FUSEJIT_NVRTC", other}, {"FUSEJIT_EXACT_COMPILER", "1"}}), "compiles=3");
  check_clean(run({{"FUSEJIT_EXACT_COMPILER", "1"}}), "compiles=0");
  const Result either = run({});
  check_clean(either, "compiles=0");
  CHECK_FALSE(contains(either.out, "libnvrtc"));
}

TEST_CASE("a cubin that the driver is too old for is not loaded") {
  const Scratch scratch;
  run_probe(scratch, {"warm=64"});
  CHECK_HAS(run_probe(scratch, {"launch=64"}, {{"STAND_IN_CUDA_VERSION", "11080"}}).err,
            "supports CUDA 11", "Upgrade the driver");
}

TEST_CASE("no home or a read-only cache or a full disk costs one warning") {
  const Scratch scratch;
  const std::vector<std::string> steps{"launch=8", "launch=16", "launch=24", "launch=16"};
  check_one_warning(
      run_probe(scratch, steps, {{"FUSEJIT_CACHE_DIR", ""}, {"HOME", ""}, {"XDG_CACHE_HOME", ""}}),
      "compiles=3", "FUSEJIT_CACHE_DIR");
  CHECK(scratch.files("").empty());
  run_probe(scratch, {"launch=8"});
  check_one_warning(run_probe(scratch, steps, {{"PROBE_FAULT", "read-only"}}),
                    "compiles=2 disk_hits=1", "Read-only");
  check_one_warning(run_probe(scratch, steps, {{"PROBE_FAULT", "full"}}), "compiles=2 disk_hits=1",
                    "No space");
  CHECK(scratch.files("cache/kernels-v1/work").empty());
  check_one_warning(run_probe(scratch, steps, {{"FUSEJIT_CACHE_DIR", "/dev/null/x"}}), "compiles=3",
                    "Not a directory");
}

TEST_CASE("forking after warming or launching") {
  const Scratch scratch;
  check_clean(run_probe(scratch, {"warm=64", "fork", "launch=64", "launch=8"}),
              "compiles=3 disk_hits=1");
  CHECK_HAS(run_probe(scratch, {"launch=64", "fork", "launch=64"}).err, "forked", "spawn");
}

TEST_CASE("forking during a compile") {
#ifdef __SANITIZE_ADDRESS__
  SKIP("ASan's malloc can stay locked in a child that is forked beside another thread");
#endif
  const Scratch scratch;
  // The child neither hangs in NVRTC nor waits on its parent's lock.
  check_clean(run_probe(scratch, {"slow-in-background", "fork", "slow", "launch=16"},
                        {{"FUSEJIT_LOCK_TIMEOUT", "10m"}}),
              "disk_hits=1");
  for (const char* delay : {"30", "90", "170"}) {
    check_clean(run_probe(scratch, {std::string("compile-for-ever=") + delay, "fork", "launch=24"},
                          {{"FUSEJIT_CACHE_SIZE", "0"}}),
                "compiles=");
  }
}

TEST_CASE("exit during a compile is clean") {
  check_clean(run_probe(Scratch(), {"slow-in-background"}), "compiles=0");
  for (int delay = 0; delay < 200; delay += 13) {
    check_clean(run_probe(Scratch(), {formatted("compile-for-ever={}", delay)}), "compiles=");
  }
}

TEST_CASE("a decimal-comma locale changes no key") {
  const Scratch scratch;
  REQUIRE_EQ(
      Process({"localedef", "-i", "de_DE", "-f", "UTF-8", scratch / "de_DE.UTF-8"}, {}).wait().code,
      0);
  scratch.write("k.cu", "static_assert(EPS == 1.5e-5f); __global__ void k(T*) {}");
  check_clean(run_probe(scratch, {"locale=de_DE.UTF-8", "warm=4096", "file=k.cu"},
                        {{"LOCPATH", scratch.path()},
                         {"ASAN_OPTIONS", "detect_leaks=0"}}),  // glibc leaks LOCPATH.
              "compiles=3");
  check_clean(run_probe(scratch, {"launch=4096", "file=k.cu"}), "compiles=0");
}

}  // namespace fusejit::test
