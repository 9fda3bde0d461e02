// Users' kernels on the real driver.
#include <bit>
#include <cmath>

#include "tests/gpu/harness.hpp"
#include "tests/runner.hpp"

namespace fusejit::test {

TEST_CASE("a template takes each floating-point type") {
  const char* source = R"(
    template <class T, int N> __global__ void scale(T* x, float by) {
      if (threadIdx.x < N) x[threadIdx.x] = T(float(x[threadIdx.x]) * by);
    })";
  for (const DType dtype : {DType::fp32, DType::fp16, DType::bf16}) {
    Array x(dtype, {3});
    const Kernel scale = engine().kernel(source, "scale<T, N>", {{"T", dtype}, {"N", 2}});
    scale.launch({.block = 32}, x.fill({1, -2, 3}).tensor().data, 2.5f);
    CHECK(x.values() == std::vector{2.5, -5.0, 3.0});
    CHECK_ERROR(scale.launch({}, x.tensor().data, 2.5), invalid_argument, "argument 2",
                "float of 4 bytes");
    CHECK_ERROR(scale.launch({}, x.tensor().data), invalid_argument, "takes 2");
  }
}

TEST_CASE("parameters reach the device exactly") {
  const char* source = R"(
    __global__ void get(float* f, double* d, long long* n, char* s) {
      f[0] = A, f[1] = B, f[2] = LOW, *d = D, *n = BIG;
      for (int i = 0; i < sizeof(S); ++i) s[i] = S[i];
    })";
  const std::string text = "\"; }\n#error \\ ?\?/ é";
  const DeviceMemory f(12), d(8), n(8), s(text.size() + 1);
  engine()
      .kernel(source, "get",
              {{"A", 1e-5f},
               {"B", 1.0000001e-5f},
               {"LOW", -INFINITY},
               {"D", 0.1},
               {"BIG", INT64_MIN},
               {"S", text}})
      .launch({}, f.as(), d.as(), n.as(), s.as());
  CHECK(f.read<float>() == std::vector{1e-5f, 1.0000001e-5f, -INFINITY});
  CHECK_EQ(d.read<double>()[0], 0.1);
  CHECK_EQ(n.read<std::int64_t>()[0], INT64_MIN);
  CHECK_EQ(std::string(s.read<char>().data()), text);
}

TEST_CASE("blocks that sync their grid see each other's values") {
  const Kernel mirror = engine().kernel(R"(
    #include <cooperative_groups.h>
    __global__ void mirror(int* seen, int* posted) {
      posted[blockIdx.x] = 10 * blockIdx.x;
      cooperative_groups::this_grid().sync();
      seen[blockIdx.x] = posted[gridDim.x - 1 - blockIdx.x];
    })",
                                        "mirror");
  const DeviceMemory seen(12), posted(12);
  CHECK_ERROR(mirror.launch({.grid = 1 << 20}, seen.as(), posted.as()), invalid_argument,
              "at once");
  mirror.launch({.grid = 3, .dependent_launch = true}, seen.as(), posted.as());
  CHECK(seen.read<int>() == std::vector{20, 10, 0});
}

TEST_CASE("an edited header's code is what runs") {
  const Scratch scratch;
  const Engine cached(scratch.config());
  const fs::path file =
      scratch.write("k.cu", "#include \"v.h\"\n__global__ void k(int* p) { *p = V; }");
  const DeviceMemory out(4);
  for (const int value : {1, 2, 1}) {
    scratch.write("v.h", formatted("#define V {}", value));
    cached.kernel(Source::from_file(file), "k").launch({}, out.as());
    CHECK_EQ(out.read<int>()[0], value);
  }
  CHECK_EQ(cached.counters().compiles, 2);
}

TEST_CASE("dynamic shared memory reaches the device's limit") {
  const char* source = R"(
    __global__ void last(int* out, int count) {
      extern __shared__ int values[];
      __shared__ int fixed[256];
      fixed[threadIdx.x] = 1;
      for (int i = threadIdx.x; i < count; i += 256) values[i] = i;
      __syncthreads();
      if (threadIdx.x == 0) *out = values[count - 1] + fixed[count % 256];
    })";
  const Kernel last = engine().kernel(source, "last");
  CHECK_EQ(last.preload().resources.shared_bytes, 1024);
  int limit = 0;
  CUDA(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
  const DeviceMemory out(4);
  const auto launch = [&](int bytes) {
    last.launch({.block = 256, .shared_bytes = static_cast<std::size_t>(bytes)}, out.as(),
                bytes / 4);
  };
  for (const int bytes : {1024, 48 << 10, limit - 1024}) {
    launch(bytes);
    CHECK_EQ(out.read<int>()[0], bytes / 4);
  }
  CHECK_ERROR(launch(limit), invalid_argument, "at most");
}

TEST_CASE("blocks launch in clusters where the GPU has them") {
  const char* source = R"(
    #include <cooperative_groups.h>
    __global__ void ranks(int* out) {
    #if __CUDA_ARCH__ >= 900
      out[blockIdx.x] = cooperative_groups::this_cluster().block_rank();
    #endif
    })";
  const Kernel ranks = engine().kernel(source, "ranks", {}, {.arch_specific = true});
  const DeviceMemory out(32 * sizeof(int));
  if (device_arch() < 90) {
    CHECK_ERROR(ranks.launch({.grid = 32, .cluster = 4}, out.as()), invalid_argument, "sm_90");
    SKIP("this GPU has no clusters");
  }
  for (const int size : {4, device_arch() == 90 ? 16 : 8}) {
    ranks.launch({.grid = 32, .cluster = size}, out.as());
    for (int block = 0; const int rank : out.read<int>()) CHECK_EQ(rank, block++ % size);
  }
}

TEST_CASE("a chain of dependent launches keeps its order") {
  const char* source = R"(
    #include <cuda_device_runtime_api.h>
    __global__ void step(int* counter) {
    #if __CUDA_ARCH__ >= 900
      cudaGridDependencySynchronize();
      cudaTriggerProgrammaticLaunchCompletion();
    #endif
      *counter += 1;
    })";
  const Kernel step = engine().kernel(source, "step");
  const DeviceMemory counter(4);
  for (int i = 0; i < 500; ++i) step.launch({.dependent_launch = true}, counter.as());
  CHECK_EQ(counter.read<int>()[0], 499);
}

TEST_CASE("the standard headers compute the right values") {
  const char* source = R"(
    #include <algorithm>
    #include <cmath>
    #include <limits>
    __global__ void k(double* out, float x, int n) {
      out[0] = std::sqrt(n * n), out[1] = std::pow(x, n), out[2] = std::fmax(x, 2.75), out[3] = std::abs(-x);
      out[4] = std::clamp(n, 0, 2), out[5] = -INFINITY, out[6] = std::numeric_limits<float>::denorm_min();
    })";
  const DeviceMemory out(7 * sizeof(double));
  engine().kernel(source, "k").launch({}, out.as(), 0.5f, 3);
  CHECK(out.read<double>() == std::vector<double>{3, 0.125, 2.75, 0.5, 2, -INFINITY, 0x1p-149});
}

}  // namespace fusejit::test
