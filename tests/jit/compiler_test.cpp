#include "jit/compiler.hpp"

#include <clocale>

#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

Binary build(const Source& source, const char* entry = "k", const Params& params = {},
             const KernelOptions& options = {}, int arch = 90) {
  return compile(find_toolchain(Config::from_environment().nvrtc),
                 user_program(source, entry, params, options), {arch});
}

}  // namespace

TEST_CASE("a compile reports the lowered name and signature and resources") {
  const Binary binary = build(R"(
    namespace ops {
    template <class T, int N> __global__ void k(T* out, const int2* at, float by) {
      __shared__ T tile[N];
      int scratch[32];
      for (int i = 0; i < 32; ++i) scratch[at[i].x] = i;
      tile[threadIdx.x] = scratch[at->y];
      __syncthreads();
      *out = tile[at->x] * by;
    }
    }
    __global__ void other() { int unused; })",
                              "ops::k<T, N / 2>", {{"T", DType::fp64}, {"N", 128}});
  CHECK_EQ(binary.symbol, "_ZN3ops1kIdLi64EEEvPT_PK4int2f");
  CHECK_EQ(binary.signature, "double*, int2 const*, float");
  CHECK_GT(binary.resources.registers, 8);
  CHECK_EQ(binary.resources.shared_bytes, 512);
  CHECK_EQ(binary.resources.local_bytes, 128);
  CHECK(binary.cubin.starts_with("\177ELF"));
  CHECK_HAS(binary.log, "kernel.cu(12)", "unused");
  CHECK_FALSE(contains(binary.log, "ptxas"));
}

TEST_CASE("a compile leaves the thread's locale as it was") {
  uselocale(LC_GLOBAL_LOCALE);
  build("__global__ void k() {}");
  CHECK(uselocale(nullptr) == LC_GLOBAL_LOCALE);
}

TEST_CASE("parameter sizes are read for every kind of type") {
  const char* source = R"(
    struct Empty {};
    struct Odd { char c[7]; };
    __global__ void k(bool, char, short, unsigned, double, const float* __restrict__, float4, Empty,
                      const __grid_constant__ Odd, T) {})";
  for (const int arch : {80, 90}) {
    CHECK(
        build(source, "k", {{"T", DType::fp16}}, {.flags = {arch == 80 ? "-G" : "-lineinfo"}}, arch)
            .parameter_sizes == std::vector<std::uint32_t>{1, 1, 2, 4, 8, 8, 16, 1, 7, 2});
  }
  CHECK(build("__global__ void k() {}").parameter_sizes.empty());
}

TEST_CASE("spills are counted") {
  const char* source = R"(
    __global__ void k(volatile float* p) {
      float v[64];
      #pragma unroll
      for (int i = 0; i < 64; ++i) v[i] = p[i];
      #pragma unroll
      for (int i = 0; i < 64; ++i) p[i] = v[63 - i];
    })";
  CHECK_EQ(build(source).resources.spill_bytes, 0);
  CHECK_GT(build(source, "k", {}, {.flags = {"--maxrregcount=24"}}).resources.spill_bytes, 0);
}

TEST_CASE("errors name the user's own files and lines") {
  const Scratch scratch;
  scratch.write("lib/inner.cuh", "\n\n__device__ int f() { return nothing; }\n");
  const fs::path file =
      scratch.write("main.cu", "#include \\\n\"lib/inner.cuh\"\n__global__ void k() { oops; }");
  CHECK_ERROR(build(Source::from_file(file), "k", {{"N", 1}}), compile, "k N=1 for sm_90",
              (scratch / "lib/inner.cuh").string() + "(3)", file.string() + "(3)", "oops");
  CHECK_ERROR(build("#include \"../gone.h\""), compile, "cannot open source file \"../gone.h\"");
  CHECK_ERROR(build("template <class T> __global__ void k() {}"), compile, "scale<T, N>");
  CHECK_ERROR(build("__global__ void k(float* p) { __shared__ float s[65536]; s[int(*p)] = 1; *p = "
                    "s[int(p[1])]; }"),
              compile, "too much shared data");
  CHECK_ERROR(build("__global__ void k() {}", "k", {{"norm", 1}}), compile, "rename it");
  CHECK_ERROR(build("__global__ void k() {}", "j"), compile, "\"j\" is undefined");
  CHECK_ERROR(build("__device__ void k() {}"), compile, "k");
  CHECK_ERROR(build("__global__ void k() {}", "k", {}, {.flags = {"--nonsense"}}), compile,
              "nonsense");
  CHECK_ERROR(build("__global__ void k() {}", "k", {}, {}, 199), no_compiler, "sm_199", "sm_90");
  CHECK_ERROR(Source::from_file(scratch / "absent.cu"), io, "absent.cu");
}

TEST_CASE("only a kernel that waits is marked for dependent launch") {
  const char* source = R"(
    __global__ void idle() {}
    __global__ void k() {
    #if __CUDA_ARCH__ >= 900
      asm volatile("griddepcontrol.wait;");
    #endif
    })";
  CHECK(build(source).waits);
  CHECK_FALSE(build(source, "idle").waits);
  CHECK_FALSE(build(source, "k", {}, {}, 80).waits);
}

TEST_CASE("arch_specific unlocks the a target") {
  const char* source = R"(__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); })";
  CHECK_ERROR(build(source), compile, "wgmma");
  CHECK_FALSE(build(source, "k", {}, {.arch_specific = true}).cubin.empty());
}

TEST_CASE("the standard headers work alone and beside the toolkit's") {
  std::string standard;
  for (const char* name :
       {"cstdint",   "cmath",    "cfloat",           "limits",    "type_traits", "climits",
        "cstddef",   "cassert",  "cstdio",           "cstdlib",   "cstring",     "utility",
        "algorithm", "array",    "initializer_list", "stdbool.h", "stdint.h",    "math.h",
        "float.h",   "limits.h", "stddef.h",         "assert.h",  "stdio.h"}) {
    standard += formatted("#include <{}>\n", name);
  }
  const std::string toolkit =
      "#include <cuda.h>\n#include <cuda_runtime.h>\n#include <cuda/atomic>\n"
      "#include <cuda_fp16.h>\n#include <cuda/std/cstdint>\n#include <cuda/std/limits>\n"
      "#include <cuda/std/cfloat>\n#include <cuda/std/type_traits>\n#include "
      "<cooperative_groups.h>\n";
  const std::string body = R"(
    using namespace std;
    constexpr uint cdiv(uint a, uint b) { return (a + b - 1) / b; }
    static_assert(cdiv(5, 2) == std::array<uint, 2>{1, 3}[1] && std::make_pair(1, 2).second == 2);
    static_assert(is_same_v<make_index_sequence<2>, index_sequence<0, 1>>);
    struct Pair { char a; std::int32_t b; };
    enum class Small : uint8_t {};
    static_assert(sizeof(std::int64_t) == 8 && sizeof(uintptr_t) == 8 && INT32_MIN < 0 && UINT16_MAX == 65535);
    static_assert(numeric_limits<int8_t>::min() == -128 && numeric_limits<uint64_t>::max() == SIZE_MAX);
    static_assert(numeric_limits<const int>::max() == INT_MAX && numeric_limits<long long>::lowest() == LLONG_MIN);
    static_assert(numeric_limits<int>::digits10 == 9 && numeric_limits<bool>::max());
    static_assert(numeric_limits<float>::lowest() == -FLT_MAX && 1 + FLT_EPSILON > 1 && 1 + DBL_EPSILON / 2 == 1);
    static_assert(numeric_limits<double>::infinity() > DBL_MAX && INFINITY > FLT_MAX);
    static_assert(is_same_v<decay_t<const int(&)[3]>, const int*> && is_same_v<remove_pointer_t<int* const>, int>);
    static_assert(is_same_v<make_unsigned_t<int64_t>, uint64_t> && is_same_v<underlying_type_t<Small>, uint8_t>);
    static_assert(is_same_v<common_type_t<int, float, short>, float> && is_same_v<conditional_t<false, int, char>, char>);
    static_assert(is_signed_v<float> && is_unsigned<bool>::value && !is_signed_v<Pair> && !is_integral_v<Small>);
    static_assert(is_trivially_copyable_v<Pair> && is_convertible_v<int, float> && conjunction_v<true_type, is_enum<Small>>);
    static_assert(is_same_v<decltype(std::exp(1.f)), float> && is_same_v<decltype(std::sqrt(2)), double>);
    __global__ void k(float* p, std::size_t n) {
      assert(min(n, uint64_t{4}) > 0 && max(int64_t{1}, 0L) > 0);
      std::swap(p[1], p[2]);
      *p = std::max(std::pow(*p, 2.0) + sqrt(n), M_PI) + std::isnan(*p) + std::abs(*p) + max(1, 2) + min(*p, 1.f);
    })";
  CHECK_EQ(build("\xEF\xBB\xBF" + standard + body + "static_assert(offsetof(Pair, b) == 4);").log,
           "");
  CHECK_FALSE(contains(build(standard + toolkit + body).log, "warning #"));
  CHECK_FALSE(contains(build(toolkit + standard + body).log, "warning #"));
}

TEST_CASE("a value never turns into code") {
  const char* source = R"(
    static_assert(sizeof(S) == 22 && S[0] == '"' && S[2] == '\n');
    static_assert(sizeof(N) == 4 && sizeof(BIG) == 8 && N == -2147483647 - 1 && F == 1e-5f && !B);
    __global__ void k() {})";
  CHECK_EQ(build(source, "k",
                 {{"S", "\";\n#error injected\n//"},
                  {"N", INT32_MIN},
                  {"BIG", 1LL << 40},
                  {"F", 1e-5f},
                  {"B", false}})
               .log,
           "");
  CHECK_ERROR(build(source, "k", {{"N; int x", 1}}), invalid_argument, "not a C++ identifier");
  CHECK_ERROR(build(source, "k", {{"N", 1}, {"N", 2}}), invalid_argument, "twice");
  for (const char* entry : {"", "k\n#error", "k;", "k//", "&k", "k\""}) {
    CHECK_ERROR(build(source, entry), invalid_argument, "must name a kernel");
  }
  CHECK_ERROR(Value(UINT64_MAX), invalid_argument, "int64_t");
}

TEST_CASE("a parameter tested by the preprocessor is refused") {
  CHECK_ERROR(build("\n#if N > 4\n#endif", "k", {{"N", 8}}), invalid_argument, "kernel.cu(2)",
              "if constexpr");
  CHECK_ERROR(build("#define A (N > 4)\n#define B A\n#if B\n#endif", "k", {{"N", 8}}),
              invalid_argument, "kernel.cu(3) tests it");
  CHECK_ERROR(build("#if B\n#endif", "k", {{"N", 8}}, {.flags = {"-DB=N"}}), invalid_argument,
              "tests it");
  CHECK_ERROR(build("#define N 16", "k", {{"N", 8}}), invalid_argument, "defines it");
  CHECK_ERROR(build("", "k", {{"N", 8}}, {.flags = {"-DN=4"}}), invalid_argument, "the flag -DN=4");
  CHECK_NOTHROW(
      build("#define TWICE(N) 2 * N\n#define SIZE N\n#if TWICE(1)\n__global__ void k(int "
            "(*)[SIZE]) {}\n#endif",
            "k", {{"N", 8}}));
}

TEST_CASE("flags that escape the key are refused") {
  for (const char* flag :
       {"-I/usr/include", "--include-path=x", "-include", "--pre-include=x.h", "-arch=sm_80",
        "--pch", "-rdc=true", "-Xptxas=-O3,--options-file=x", "-DX=1\n#error"}) {
    CHECK_ERROR(build("", "k", {}, {.flags = {flag}}), invalid_argument, "flag");
  }
  CHECK_FALSE(build("consteval int f() { return X; } __global__ void k(int* p) { *p = f(); }", "k",
                    {}, {.flags = {"-std=c++20", "-DX=-1", "--use_fast_math"}})
                  .cubin.empty());
}

}  // namespace fusejit::test
