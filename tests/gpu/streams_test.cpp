// Ops among threads, streams, graphs and forks, on the real driver.
#include <algorithm>
#include <thread>

#include <sys/wait.h>
#include <unistd.h>

#include "tests/gpu/harness.hpp"

namespace fusejit::test {
namespace {

struct Norm {
  explicit Norm(std::size_t width, int rows = 4)
      : width(width), x(DType::bf16, {rows, width}), out(DType::bf16, {rows, width}) {
    x.fill(random_values(x.size(), 3));
  }
  void launch(const Engine& with, Stream stream) const {
    rms_norm(with, stream, out.tensor(), x.tensor(), std::nullopt);
  }
  bool correct() const {
    return rms_norm_error(out.values(), x.values(), {}, width, DType::bf16, {}) <= 1;
  }

  std::size_t width;
  Array x, out;
};

bool succeeds_in_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    try {
      _exit(work() ? 0 : 1);
    } catch (...) {
      _exit(2);
    }
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

void run_in_fresh_process(const std::string& test) {
  const Result result =
      Process({build_folder() / "gpu_tests", "--no-skip", "--test-case=" + test}, {}).wait();
  CHECK_HAS(result.out, " 1 passed", "SUCCESS");
}

}  // namespace

TEST_CASE("a new thread's first CUDA call is a launch on the null stream") {
  const Norm first(136), again(136), per_thread(136);
  std::jthread([&] { CHECK_NOTHROW(first.launch(engine(), nullptr)); }).join();
  std::jthread([&] { CHECK_NOTHROW(again.launch(engine(), nullptr)); }).join();
  std::jthread([&] { CHECK_NOTHROW(per_thread.launch(engine(), cudaStreamPerThread)); }).join();
  CHECK(first.correct());
  CHECK(again.correct());
  CHECK(per_thread.correct());
}

TEST_CASE("fresh: warm then fork then launch" * doctest::skip()) {
  const Scratch scratch;
  const Engine warmed(scratch.config());
  const Manifest manifest = Manifest().add_op("rms_norm hidden=256 dtype=bf16 weight=false");
  REQUIRE_EQ(warm(warmed, manifest, {.archs = {"sm_90"}}).compiled, 2);
  CHECK(succeeds_in_child([&] {
    const Norm norm(256), other(264);
    norm.launch(warmed, nullptr);
    other.launch(warmed, nullptr);
    return norm.correct() && other.correct();
  }));
}

TEST_CASE("a child forked after warming launches" * doctest::test_suite("process")) {
  run_in_fresh_process("fresh: warm then fork*");
}

TEST_CASE("a child forked after a launch gets a clear error" * doctest::test_suite("process")) {
  const Norm norm(256);
  norm.launch(engine(), nullptr);
  CHECK(succeeds_in_child([&] {
    return unmet([&] { norm.launch(engine(), nullptr); }, ErrorKind::driver, {"forked", "spawn"})
        .empty();
  }));
  CHECK(norm.correct());
}

TEST_CASE("fresh: launches go on after cudaDeviceReset" * doctest::skip()) {
  for (int round = 0; round < 2; ++round) {
    {
      const Norm norm(256);
      std::jthread([&] { CHECK_NOTHROW(norm.launch(engine(), nullptr)); }).join();
      norm.launch(engine(), nullptr);
      CHECK(norm.correct());
    }
    CUDA(cudaDeviceReset());
  }
}

TEST_CASE("kernels outlive a context" * doctest::test_suite("process")) {
  run_in_fresh_process("fresh: launches go on*");
}

TEST_CASE("a first call inside a capture replays after its engine and cache are gone") {
  const Norm captured(1160), eager(1160);
  const DeviceMemory flag(4);
  const SideStream side;
  cudaGraph_t graph = nullptr;
  {
    const Scratch scratch;
    const Engine brief(scratch.config());
    CUDA(cudaStreamBeginCapture(side.stream, cudaStreamCaptureModeGlobal));
    captured.launch(brief, side.stream);
    brief.kernel("__global__ void set(int* p) { *p = 14; }", "set")
        .launch({.stream = side.stream, .shared_bytes = 60 << 10}, flag.as<int>());
    CUDA(cudaStreamEndCapture(side.stream, &graph));
    CHECK_EQ(brief.counters().compiles, 2);
  }
  CHECK_FALSE(captured.correct());
  cudaGraphExec_t replay = nullptr;
  CUDA(cudaGraphInstantiate(&replay, graph, 0));
  CUDA(cudaGraphLaunch(replay, side.stream));
  eager.launch(engine(), nullptr);
  CHECK(captured.correct());
  CHECK(captured.out.values() == eager.out.values());
  CHECK_EQ(flag.read<int>()[0], 14);
  CUDA(cudaGraphExecDestroy(replay));
  CUDA(cudaGraphDestroy(graph));
}

TEST_CASE("an op runs in the caller's stream and on each device") {
  const Kernel producer = engine().kernel(late_producer, "produce", {{"N", 512}});
  int count = 0;
  CUDA(cudaGetDeviceCount(&count));
  for (int device = 0; device < count; ++device) {
    CUDA(cudaSetDevice(device));
    const Norm norm(512, 1);
    const DeviceMemory weight(1024);
    const SideStream side;
    preload(engine(), Manifest().add_op("rms_norm hidden=512 dtype=bf16 weight=false"), device);
    CUDA(cudaSetDevice(0));
    producer.launch({.block = 128, .stream = side.stream}, norm.x.tensor().data, weight.as(), 0,
                    20'000'000);
    norm.launch(engine(), side.stream);
    CUDA(cudaSetDevice(device));
    CHECK(norm.correct());
  }
  CUDA(cudaSetDevice(0));
}

}  // namespace fusejit::test
