// Runs the steps named by its arguments against the shared library, then prints what happened.
// The pointers that it launches with are made up: it is meant for the stand-in driver.
#include <algorithm>
#include <clocale>
#include <cstdio>
#include <fstream>
#include <functional>
#include <locale>
#include <set>
#include <thread>

#include <fusejit/fusejit.hpp>
#include <sys/wait.h>
#include <unistd.h>

namespace {

using namespace fusejit;
using namespace std::chrono_literals;

/// Keeps NVRTC busy for about a second.
constexpr const char* slow_source = R"(
template <int N> __device__ __noinline__ float step(float x) {
  if constexpr (N == 0) return x; else return step<N - 1>(sinf(x) + N);
}
__global__ void slow(float* p) { *p = step<60>(*p); }
)";

void launch(const Engine& engine, int hidden, int rows = 4, std::uintptr_t shift = 0) {
  const auto at = [&](std::uintptr_t slot) {
    return reinterpret_cast<void*>((slot << 32) + shift);
  };
  rms_norm(engine, nullptr, {at(1), DType::bf16, {rows, hidden}},
           {at(2), DType::bf16, {rows, hidden}}, ConstTensor{at(3), DType::bf16, {hidden}},
           {.eps = 1e-5f});
}

void compile_slowly(const Engine& engine) { engine.kernel(slow_source, "slow").compile("sm_90"); }

/// Asks for a different kernel for each number in "first,last", and prints the number after each.
void miss(const Engine& engine, const std::string& range) {
  for (int n = std::stoi(range); n <= std::stoi(range.substr(range.find(',') + 1)); ++n) {
    try {
      if (n % 2 == 0) {
        launch(engine, n);
      } else {
        engine.kernel("// One\n__global__ void k() {}", "k", {{"N", n}}).compile("sm_90");
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::not_cached) throw;
    }
    std::printf("%d\n", n);
    std::fflush(stdout);
  }
}

void wait_for_a_lock(const Engine& engine) {
  const auto work = engine.config().cache_dir / "kernels-v1/work";
  while (!exists(work) || is_empty(work)) std::this_thread::sleep_for(1ms);
  std::this_thread::sleep_for(150ms);
}

void report(const Engine& engine) {
  const Counters counters = engine.counters();
  std::printf("compiles=%lu disk_hits=%lu bundle_hits=%lu remote_hits=%lu\n", counters.compiles,
              counters.disk_hits, counters.bundle_hits, counters.remote_hits);
  std::set<std::string> libraries;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("libnvrtc") != std::string::npos || line.find("libcuda") != std::string::npos) {
      libraries.insert(line.substr(line.find('/')));
    }
  }
  for (const std::string& library : libraries) std::printf("loaded %s\n", library.c_str());
}

void run_step(const Engine& engine, const std::string& step) {
  const std::string name = step.substr(0, step.find('='));
  const std::string value = step.substr(std::min(name.size() + 1, step.size()));
  if (name == "launch") {
    launch(engine, std::stoi(value));
  } else if (name == "launch-unaligned") {
    launch(engine, std::stoi(value), 777, 2);
  } else if (name == "launch-in-threads") {
    std::vector<std::jthread> threads(4);
    for (auto& thread : threads) thread = std::jthread([&] { launch(engine, std::stoi(value)); });
  } else if (name == "churn") {
    for (int i = 0; i < std::stoi(value); ++i) launch(Engine(engine.config()), 8 * (1 + i % 6));
  } else if (name == "miss") {
    miss(engine, value);
  } else if (name == "warm") {
    warm(engine, Manifest().add_op("rms_norm dtype=bf16 eps=1e-5 hidden=" + value),
         {.archs = {"90"}});
  } else if (name == "file") {
    engine.kernel(Source::from_file(value), "k", {{"T", DType::bf16}, {"EPS", 1.5e-5f}})
        .launch({}, nullptr);
  } else if (name == "string") {
    engine.kernel(value, "k", {{"N", 3}, {"S", "a\"b\n"}}, {.flags = {"-DX=1"}})
        .launch({}, nullptr);
  } else if (name == "slow") {
    compile_slowly(engine);
  } else if (name == "slow-in-background") {
    std::thread([engine] { compile_slowly(engine); }).detach();
    wait_for_a_lock(engine);
  } else if (name == "compile-for-ever") {
    std::thread([engine] {
      for (int n = 0;; ++n)
        engine.kernel("__global__ void k() {}", "k", {{"N", n}}).compile("sm_90");
    }).detach();
    std::this_thread::sleep_for(std::chrono::milliseconds(std::stoi(value)));
  } else if (name == "locale") {
    std::locale::global(std::locale(value));
    if (*std::localeconv()->decimal_point != ',')
      throw std::runtime_error("not a decimal-comma locale");
  } else if (name == "fork") {  // The child takes the remaining steps.
    if (const pid_t child = fork(); child != 0) {
      int status = 0;
      waitpid(child, &status, 0);
      std::exit(WIFEXITED(status) ? WEXITSTATUS(status) : 99);
    }
  } else {
    throw std::runtime_error("unknown step " + step);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const Config config = Config::from_environment();
  const Engine engine(config);
  for (int i = 1; i < argc; ++i) run_step(engine, argv[i]);
  report(engine);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
