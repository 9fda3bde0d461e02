// Recordings that are long enough to be written in place.
#include <csignal>
#include <fstream>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

/// The bytes that this thread has read and written.
std::uint64_t bytes_moved() {
  std::ifstream counts("/proc/thread-self/io");
  std::string label;
  std::uint64_t read = 0, written = 0;
  counts >> label >> read >> label >> written;
  REQUIRE(counts.good());
  return read + written;
}

/// A miss is recorded before it fails, so nothing needs compiling.
Config recording_misses(const Scratch& scratch, const fs::path& name = "r.json") {
  Config config = scratch.config();
  config.compile = CompileMode::off;
  config.cache_size = 0;
  config.record = scratch / name;
  return config;
}

Environment probe_recording(const std::string& fault = "") {
  return {{"FUSEJIT_RECORD", "r.json"}, {"FUSEJIT_COMPILE", "off"}, {"PROBE_FAULT", fault}};
}

/// What the probe's step `miss` records for these numbers.
Manifest misses(int first, int last) {
  Manifest manifest = Manifest().add_arch("90");
  for (int n = first; n <= last; ++n) {
    if (n % 2 == 0) {
      manifest.add_op(formatted("rms_norm dtype=bf16 eps=1e-5 hidden={}", n));
    } else {
      manifest.add_kernel("// One\n__global__ void k() {}", "k", {{"N", n}});
    }
  }
  return manifest;
}

/// By turns a kernel with a source of its own, and one more specialization of a shared source.
void miss_kernel(const Engine& engine, int n) {
  const std::string source = formatted("// {}\n__global__ void k() {{}}", n % 2 == 0 ? n : 0);
  CHECK_ERROR(engine.kernel(source, "k", {{"N", n}}).compile("sm_90"), not_cached, "");
}

}  // namespace

TEST_CASE("recording ten times the kernels moves about ten times the bytes") {
  enum Way { one_engine, engine_for_each, two_writers, hand_written };
  for (const Way way : {one_engine, engine_for_each, two_writers, hand_written}) {
    const auto cost = [&](int count) {
      const Scratch scratch;
      if (way == hand_written) scratch.write("r.json", R"({"version": 1 /* mine */})");
      // Under another name, the file is as new to the second as to another process.
      fs::create_symlink("r.json", scratch / "link.json");
      const std::uint64_t before = bytes_moved();
      {
        const Engine first(recording_misses(scratch));
        const Engine second(recording_misses(scratch, "link.json"));
        for (int n = 0; n < count; ++n) {
          miss_kernel(way == engine_for_each             ? Engine(first.config())
                      : way == two_writers && n % 3 == 0 ? second
                                                         : first,
                      n);
        }
      }
      const std::uint64_t moved = bytes_moved() - before;
      CHECK_EQ(Manifest::from_file(scratch / "r.json").size(), count);
      return moved;
    };
    INFO(way);
    CHECK_LT(cost(300), 20 * cost(30));
  }
}

TEST_CASE("a recording is whole after each kernel and tidy at its end") {
  for (const std::string start : {"", "{\r\n\t\"kernels\": [], \"version\": 1\r\n}\r\n"}) {
    const Scratch scratch;
    const fs::path path = scratch.write("r.json", start);
    {
      const Engine engine(recording_misses(scratch));
      for (int n = 0; n < 40; ++n) {
        miss_kernel(engine, n);
        CHECK_EQ(Manifest::from_file(path).size(), n + 1);
        CHECK(nlohmann::json::accept(slurp(path)));
      }
    }
    const std::string text = slurp(path);
    CHECK_EQ(nlohmann::json::parse(text).at("kernels").size(), 20);
    CHECK_FALSE(contains(text, std::string(20, ' ')));
    CHECK_EQ(text == Manifest::from_file(path).to_json(), start.empty());
  }
}

TEST_CASE("what a person does to a file while it is recorded to is kept") {
  const Scratch scratch;
  const fs::path path = scratch / "r.json";
  {
    const Engine engine(recording_misses(scratch));
    for (int n = 0; n < 20; ++n) miss_kernel(engine, n);
    fs::remove(path);
    for (int n = 20; n < 24; ++n) miss_kernel(engine, n);
    std::string text = slurp(path);
    scratch.write(path, text.insert(text.rfind(']'), "// mine\n"));
    for (int n = 24; n < 28; ++n) miss_kernel(engine, n);
  }
  CHECK_HAS(slurp(path), "// mine\n");
  CHECK_EQ(Manifest::from_file(path).size(), 28);
}

TEST_CASE("SIGKILL in any write loses no recorded kernel and spoils no manifest") {
  // These writes take in the last plain rewrites, the first that leaves room, and some in place.
  for (int write = 15; write <= 27; ++write) {
    INFO(write);
    const Scratch scratch;
    const Result killed =
        run_probe(scratch, {"miss=1,40"}, probe_recording(formatted("killed-in-write-{}", write)));
    REQUIRE_EQ(killed.code, -SIGKILL);
    const int done = static_cast<int>(split(killed.out, "\n").size());
    const Manifest left = Manifest::from_file(scratch / "r.json");
    CHECK_EQ(left.to_json(), misses(1, done).to_json());

    CHECK_EQ(run_probe(scratch, {formatted("miss={0},{0}", done + 1)}, probe_recording()).err, "");
    CHECK_EQ(slurp(scratch / "r.json"), misses(1, done + 1).to_json());
    CHECK_EQ(scratch.files("").size(), 1);
  }
}

TEST_CASE("processes that record at length into one file lose nothing and disturb no reader") {
  for (const std::string fault : {"", "mandatory-locks", "useless-locks"}) {
    INFO(fault);
    const Scratch scratch;
    scratch.write("r.json", Manifest().to_json());
    std::atomic<int> running = 3, reads = 0;
    in_threads(4, [&](int thread) {
      if (thread < 3) {
        const std::string step = formatted("miss={},{}", 1 + 30 * thread, 50 + 30 * thread);
        const Result result = run_probe(scratch, {step}, probe_recording(fault));
        --running;
        CHECK_EQ(result.code, 0);
        CHECK_EQ(result.err, "");
      }
      for (; thread == 3 && running > 0; usleep(20'000), ++reads)
        Manifest::from_file(scratch / "r.json");
    });
    CHECK_GT(reads.load(), 0);
    // Where locks exclude nobody, the last updates can be lost, but never the file.
    if (fault == "useless-locks") {
      CHECK_GT(Manifest::from_file(scratch / "r.json").size(), 0);
    } else {
      CHECK_EQ(slurp(scratch / "r.json"), misses(1, 110).to_json());
    }
  }
}

}  // namespace fusejit::test
