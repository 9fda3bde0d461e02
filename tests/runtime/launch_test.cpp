// Loading, contexts and launch arguments, against the stand-in driver.
#include <thread>

#include "tests/helpers.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test {
namespace {

using stand_in::last_launch;

const Engine& engine() {
  static const Engine shared({.cache_size = 0, .nvrtc = Config::from_environment().nvrtc});
  return shared;
}

Kernel empty_kernel() { return engine().kernel("__global__ void k() {}", "k"); }

CUcontext current_context() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  return context;
}

struct Current {
  explicit Current(CUcontext context) { cuCtxPushCurrent(context); }
  ~Current() {
    CUcontext popped = nullptr;
    cuCtxPopCurrent(&popped);
  }
};

}  // namespace

TEST_CASE("a launch passes its geometry and arguments to the driver") {
  const Kernel kernel = engine().kernel(
      "template <class A, class B> struct Two { A a; B b; };"
      "extern \"C\" __global__ void k(float* p, Two<int, short> two, unsigned long long n, float "
      "f, bool b) {}",
      "k");
  struct Two {
    int a;
    short b;
  };
  float target = 0;
  const Two two{1, 2};
  kernel.launch({.grid = {5, 6U, 7L}, .block = {32, 2}, .shared_bytes = 100}, &target, two,
                std::size_t{3}, 4.5f, true);
  CHECK_EQ(last_launch().symbol, "k");
  CHECK(last_launch().grid == std::array{5U, 6U, 7U});
  CHECK(last_launch().block == std::array{32U, 2U, 1U});
  CHECK_EQ(last_launch().shared_bytes, 100);
  CHECK_EQ(last_launch().argument<float*>(0), &target);
  CHECK_EQ(last_launch().argument<Two>(1).b, 2);
  CHECK_EQ(last_launch().argument<float>(3), 4.5f);
  CHECK_NOTHROW(kernel.launch({}, CUdeviceptr{16}, two, 3L, 4.5f, true));

  const int before = stand_in::launches();
  CHECK_ERROR(kernel.launch({}, &target), invalid_argument, "takes 5 argument(s), but was given 1");
  CHECK_ERROR(kernel.launch({}, &target, two, 3, 4.5f, true), invalid_argument,
              "argument 3 is an integer of 4 bytes", "unsigned long long of 8");
  CHECK_ERROR(kernel.launch({}, &target, two, 3L, 4.5, true), invalid_argument, "argument 4");
  CHECK_ERROR(kernel.launch({}, &target, two, 3L, 4, true), invalid_argument,
              "argument 4 is an integer", "float");
  CHECK_ERROR(kernel.launch({}, &target, two, &target, 4.5f, true), invalid_argument,
              "argument 3 is a pointer");
  CHECK_ERROR(kernel.launch({}, 1.0, two, 3L, 4.5f, true), invalid_argument, "argument 1",
              "float*");
  CHECK_EQ(stand_in::launches(), before);
}

TEST_CASE("geometry is checked before it is narrowed") {
  const Kernel kernel = empty_kernel();
  const int before = stand_in::launches();
  kernel.launch({.grid = 0});
  CHECK_ERROR(kernel.launch({.grid = (1LL << 32) + 1}), invalid_argument, "grid", "2147483647");
  CHECK_ERROR(kernel.launch({.grid = {1, 70000}}), invalid_argument, "65535");
  CHECK_ERROR(kernel.launch({.grid = -1}), invalid_argument, "grid");
  CHECK_ERROR(kernel.launch({.grid = 31, .cluster = 4}), invalid_argument,
              "multiple of the cluster");
  CHECK_ERROR(kernel.launch({.block = 0}), invalid_argument, "block");
  CHECK_ERROR(kernel.launch({.block = {64, 64}}), driver, "block (64, 64, 1)");
  CHECK_EQ(stand_in::launches(), before);
}

TEST_CASE("large shared memory and clusters are opted into on each device") {
  const Kernel kernel = empty_kernel();
  for (const int device : {0, 1}) {
    kernel.launch({.grid = 16, .shared_bytes = 200 << 10, .cluster = 16, .device = device});
    CHECK_EQ(last_launch().shared_bytes, 200 << 10);
    CHECK(last_launch().cluster == std::array{16U, 1U, 1U});
  }
  CHECK_ERROR(kernel.launch({.shared_bytes = 200 << 10, .device = 2}), invalid_argument,
              "at most 101376");
  CHECK_ERROR(kernel.launch({.grid = 2, .cluster = 2, .device = 2}), invalid_argument, "sm_90",
              "sm_86");
}

TEST_CASE("a kernel's own shared memory counts towards the default limit and the device's") {
  const Kernel kernel = engine().kernel(
      "__global__ void k(int* p) { __shared__ int s[4096]; s[p[0]] = 1; p[0] = s[p[1]]; }", "k");
  const auto launch = [&](std::size_t bytes) {
    kernel.launch({.shared_bytes = bytes, .device = 2}, nullptr);
    return last_launch().shared_bytes;
  };
  CHECK_EQ(launch((32 << 10) + 1), (32 << 10) + 1);
  CHECK_EQ(launch(83 << 10), 83 << 10);
  CHECK_ERROR(launch((83 << 10) + 1), invalid_argument, "at most 84992");
}

TEST_CASE("dependent launch needs the caller and the code and the settings to agree") {
  const char* source =
      "__global__ void k() {\n#if __CUDA_ARCH__ >= 900\nasm "
      "volatile(\"griddepcontrol.wait;\");\n#endif\n}";
  const auto dependent = [](const Kernel& kernel, const LaunchConfig& config) {
    kernel.launch(config);
    return last_launch().dependent;
  };
  const Kernel waiting = engine().kernel(source, "k");
  Config off = engine().config();
  off.dependent_launch = false;
  CHECK(dependent(waiting, {.dependent_launch = true}));
  CHECK_FALSE(dependent(waiting, {}));
  CHECK_FALSE(dependent(waiting, {.dependent_launch = true, .device = 2}));
  CHECK_FALSE(dependent(empty_kernel(), {.dependent_launch = true}));
  CHECK_FALSE(dependent(Engine(off).kernel(source, "k"), {.dependent_launch = true}));
}

TEST_CASE("a kernel that syncs its grid is launched cooperatively or refused") {
  const char* source = R"(
    #include <cooperative_groups.h>
    __noinline__ int inner() { return cooperative_groups::this_grid().sync(), threadIdx.x; }
    __noinline__ void outer(int* p) { *p = inner(); }
    __noinline__ void other(int* p) { *p = cooperative_groups::this_grid().thread_rank(); }
    __global__ void syncs(int* p) { outer(p); }
    __global__ void does_not(int* p) { other(p); })";
  const auto cooperative = [](const Kernel& kernel, const LaunchConfig& config) {
    kernel.launch(config, nullptr);
    return last_launch().cooperative;
  };
  const Kernel syncs = engine().kernel(source, "syncs"),
               plain = engine().kernel(source, "does_not");
  CHECK(cooperative(syncs, {.grid = 200}));
  CHECK_ERROR(cooperative(syncs, {.grid = 201}), invalid_argument, "(201, 1, 1)", "at once");
  CHECK_FALSE(cooperative(syncs, {.grid = 201, .cooperative = false}));
  CHECK_FALSE(cooperative(plain, {.grid = 201}));
  CHECK(cooperative(plain, {.cooperative = true}));
  CHECK(cooperative(engine().kernel(source, "syncs", {}, {.flags = {"-G"}}), {}));
  CHECK_FALSE(cooperative(engine().kernel(source, "does_not", {}, {.flags = {"-G"}}), {}));
}

TEST_CASE("a thread without a context launches on device 0 and is left without one") {
  const Kernel kernel = empty_kernel();
  in_threads(2, [&](int thread) {
    kernel.launch({.stream = thread == 0 ? nullptr : CU_STREAM_PER_THREAD});
    CHECK_EQ(last_launch().symbol, "_Z1kv");
    CHECK_EQ(last_launch().device, 0);
    CHECK_EQ(current_context(), nullptr);
  });
}

TEST_CASE("a launch goes to the named device or the stream's context") {
  const Kernel kernel = empty_kernel();
  CUcontext own = stand_in::new_context(1);
  CUcontext other = stand_in::new_context(2);
  const Current current(own);

  for (const int device : {current_device, 1}) {
    kernel.launch({.device = device});
    CHECK_EQ(last_launch().context, own);
  }
  for (const auto& [device, arch] : {std::pair{0, 90}, {2, 86}, {3, 75}}) {
    kernel.launch({.device = device});
    CHECK_EQ(last_launch().device, device);
    CHECK_EQ(last_launch().arch, arch);
  }
  Stream stream = stand_in::new_stream(other);
  kernel.launch({.stream = stream});
  CHECK_EQ(last_launch().context, other);
  CHECK_EQ(last_launch().stream, stream);
  CHECK_ERROR(kernel.launch({.stream = stream, .device = 1}), invalid_argument,
              "stream is on device 2", "device 1");
  CHECK_ERROR(kernel.launch({.device = 4}), invalid_argument, "no device 4");
  CHECK_EQ(current_context(), own);
}

}  // namespace fusejit::test
