// The host's cost of a call to rms_norm: cold, from disk and hot, each beside what the same kernel
// costs through bare NVRTC and driver calls.
//
// A first call is timed in a fresh process that already has its context, up to the end of the
// kernel. The parent re-runs this program for each sample.
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include <cuda.h>
#include <fusejit/fusejit.hpp>
#include <sys/wait.h>
#include <unistd.h>

#include "cache/disk_cache.hpp"
#include "jit/nvrtc.hpp"
#include "jit/program.hpp"
#include "measure.hpp"
#include "support/process.hpp"
#include "templates/core/row_map.h"

namespace {

using namespace fusejit;

constexpr int width = 4096;
std::atomic<long> allocations = 0;

void expect(bool success) {
  if (!success) throw std::runtime_error("a call to NVRTC, the driver or the system failed");
}

class Bench {
 public:
  explicit Bench(fs::path cache) : cache_(std::move(cache)) {
    check(cudaStreamCreate(&stream_));
    check(cudaDeviceSynchronize());
  }

  double first_call() {
    const Stopwatch watch;
    call(Engine({.cache_dir = cache_}));
    check(cudaStreamSynchronize(stream_));
    return watch.milliseconds();
  }

  /// Opens NVRTC, compiles the source that a first call left in the cache, loads and launches.
  double bare_first_call() {
    const Entry entry = cached_entry();
    const Toolchain toolchain = find_toolchain(fs::path());
    std::vector<const char*> names, texts;
    for (const auto& [name, text] : entry.sources) {
      names.push_back(name.c_str());
      texts.push_back(text.c_str());
    }
    const std::string arch = "-arch=" + std::string(entry.key["arch"]);
    const std::string preamble = "--pre-include=" + std::string(preamble_name);
    std::vector flags{arch.c_str(), preamble.c_str(), "--minimal", "--no-source-include"};
    if (std::pair(toolchain.id.major, toolchain.id.minor) >= std::pair(12, 9))
      flags.push_back("--no-cache");

    const Stopwatch watch;
    const Nvrtc& nvrtc = Nvrtc::open(toolchain);
    nvrtcProgram program = nullptr;
    nvrtc.check(nvrtc.create(&program, "#include \"templates/rows/rms_norm.cuh\"", "bare.cu",
                             static_cast<int>(names.size()), texts.data(), names.data()));
    nvrtc.check(nvrtc.add_name(program, std::string(entry.key["entry"]).c_str()));
    nvrtc.check(nvrtc.compile(program, static_cast<int>(flags.size()), flags.data()));
    std::size_t size = 0;
    nvrtc.check(nvrtc.cubin_size(program, &size));
    std::string cubin(size, '\0');
    nvrtc.check(nvrtc.cubin(program, cubin.data()));
    bare_load(cubin, entry);
    bare_launch();
    check(cudaStreamSynchronize(stream_));
    return watch.milliseconds();
  }

  void hot_calls() {
    const Engine engine({.cache_dir = cache_});
    call(engine);
    const Entry entry = cached_entry();
    bare_load(entry.binary.cubin, entry);

    constexpr int calls = 500;  // Too few to fill the launch queue.
    long allocated = 0;
    const auto time = [&](auto launch) {
      check(cudaStreamSynchronize(stream_));
      const long before = allocations;
      const Stopwatch watch;
      for (int i = 0; i < calls; ++i) launch();
      allocated += allocations - before;
      return 1000 * watch.milliseconds() / calls;
    };
    std::vector<double> ours, bare, extra;
    for (int round = 0; round < 201; ++round) {
      ours.push_back(time([&] { call(engine); }));
      bare.push_back(time([&] { bare_launch(); }));
      extra.push_back(ours.back() - bare.back());
    }
    std::printf("hot call   %8.3f us, bare cuLaunchKernelEx %.3f us: %+.3f us, %ld allocations\n",
                median(ours), median(bare), median(extra), allocated);
  }

 private:
  Entry cached_entry() const { return DiskCache(cache_, UINT64_MAX).files().at(0).read(); }

  void call(const Engine& engine) const {
    rms_norm(engine, stream_, {out_.data(), DType::bf16, {1, width}},
             {x_.data(), DType::bf16, {1, width}},
             ConstTensor{weight_.data(), DType::bf16, {width}});
  }

  void bare_load(const std::string& cubin, const Entry& entry) {
    CUmodule module = nullptr;
    expect(load_module(&module, cubin.data()) == CUDA_SUCCESS);
    expect(module_function(&function_, module, entry.binary.symbol.c_str()) == CUDA_SUCCESS);
    const auto threads =
        static_cast<unsigned>(std::stoi(std::string(entry.key["variant row_threads"])));
    attribute_.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute_.value.programmaticStreamSerializationAllowed = entry.binary.waits ? 1 : 0;
    config_ = {1, 1, 1, threads, 1, 1, 0, stream_, &attribute_, 1};
  }

  void bare_launch() {
    expect(launch(&config_, function_, arguments_.data(), nullptr) == CUDA_SUCCESS);
  }

  const SharedLibrary library{"libcuda.so.1", ErrorKind::driver, "this benchmark needs a GPU"};
  FUSEJIT_IMPORT(load_module, cuModuleLoadData);
  FUSEJIT_IMPORT(module_function, cuModuleGetFunction);
  FUSEJIT_IMPORT(launch, cuLaunchKernelEx);

  fs::path cache_;
  cudaStream_t stream_ = nullptr;
  DeviceVector<std::uint16_t> out_{random_bf16(width, 0)}, x_{random_bf16(width, 1)},
      weight_{random_bf16(width, 2)};
  std::array<std::pair<void*, std::int64_t>, 3> rows_{
      {{out_.data(), 1}, {x_.data(), 1}, {weight_.data(), 1}}};
  RowMap<2> map_{.rows = 1, .rank = 1, .axes = {}};
  std::array<void*, 4> arguments_{rows_.data(), &rows_[1], &rows_[2], &map_};
  CUfunction function_ = nullptr;
  CUlaunchAttribute attribute_{};
  CUlaunchConfig config_{};
};

double in_fresh_process(const char* mode, const fs::path& cache) {
  std::array<int, 2> ends{};
  expect(pipe(ends.data()) == 0);
  if (fork() == 0) {
    dup2(ends[1], STDOUT_FILENO);
    execl("/proc/self/exe", "latency", mode, cache.c_str(), nullptr);
    _exit(1);
  }
  close(ends[1]);
  double milliseconds = 0;
  expect(read(ends[0], &milliseconds, sizeof milliseconds) == sizeof milliseconds);
  close(ends[0]);
  wait(nullptr);
  return milliseconds;
}

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}

int main(int argc, char** argv) try {
  if (argc == 3) {
    Bench bench(argv[2]);
    const double time =
        std::string(argv[1]) == "bare" ? bench.bare_first_call() : bench.first_call();
    return std::fwrite(&time, sizeof time, 1, stdout) == 1 ? 0 : 1;
  }
  std::string folder = fs::temp_directory_path() / "fusejit-bench-XXXXXX";
  expect(mkdtemp(folder.data()) != nullptr);
  std::vector<double> cold, bare, disk;
  for (int round = 0; round < 7; ++round) {
    fs::remove_all(folder + "/cache");
    cold.push_back(in_fresh_process("fusejit", folder + "/cache"));
    bare.push_back(in_fresh_process("bare", folder + "/cache"));
    disk.push_back(in_fresh_process("fusejit", folder + "/cache"));
  }
  std::printf("cold call  %8.3f ms, bare NVRTC and load %.3f ms: %.2fx\n", median(cold),
              median(bare), median(cold) / median(bare));
  std::printf("disk call  %8.3f ms\n", median(disk));
  Bench(folder + "/cache").hot_calls();
  fs::remove_all(folder);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
