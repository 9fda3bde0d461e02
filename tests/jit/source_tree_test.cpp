#include "jit/source_tree.hpp"

#include <random>

#include "jit/directives.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

std::string includes_of(std::string_view text) {
  std::vector<std::string> names;
  for (const auto& include : scan_directives(text).includes) names.push_back(include.name);
  return join(names, " ");
}

}  // namespace

TEST_CASE("includes are found however they are spelled") {
  CHECK_EQ(
      includes_of("#include <a>\r\n  #  include\"b\"\n/* */ # /*\n*/ include <c>\n%:include <d>"),
      "a b c d");
  CHECK_EQ(includes_of("#inc\\\nlude \\\r\n<a\\\n.h>\n#if __has_include ( \"b\" )"), "a.h b");
  CHECK_EQ(includes_of("int n = 1'000; char q = '\"'; // */ /*\n#include <a>"), "a");
  CHECK_EQ(includes_of("s = \"/*\\\"\";\n#include <a>\n#error don't\n#include <b>"), "a b");
  CHECK_EQ(
      includes_of(
          "// \\\n#include <a>\n/*\n#include <b>\n*/ R\"x()\"\n#include <c>\n)x\"; x #include <d>"),
      "");
  CHECK_EQ(scan_directives("#include HEADER\n#include_next <a>\n#embed \"b\"").opaque.size(), 3);
}

TEST_CASE("the scanner ends and stays in bounds on any text") {
  const std::vector<std::string> pieces{"#",
                                        "include",
                                        "\"",
                                        "<",
                                        ">",
                                        "\\",
                                        "\n",
                                        "/*",
                                        "*/",
                                        "//",
                                        "R\"",
                                        "(",
                                        ")",
                                        "'",
                                        " ",
                                        "a",
                                        "1",
                                        "if",
                                        "__has_include",
                                        "\r"};
  std::mt19937 random(1);
  int found = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string text = round % 2 == 0 ? "#include" : "";
    for (auto n = random() % 12; n > 0; --n) text += pieces[random() % pieces.size()];
    for (const auto& include : scan_directives(text).includes) {
      REQUIRE_EQ(text.at(include.begin), include.angled ? '<' : '"');
      REQUIRE_EQ(text.at(include.end - 1), include.angled ? '>' : '"');
      ++found;
    }
  }
  CHECK_GT(found, 100);
}

TEST_CASE("the id follows the contents of nested headers and not their times or places") {
  const Scratch scratch;
  const Engine engine(scratch.config());
  const auto id_in = [&](const std::string& folder) {
    return engine
        .kernel(Source::from_file(scratch / folder / "k.cu"), "k", {},
                {.include_dirs = {scratch / folder / "include"}})
        .compile("sm_90")
        .id;
  };
  scratch.write("a/k.cu", "#include <lib/outer.h>\n__global__ void k(int* p) { *p = V; }");
  scratch.write("a/include/lib/outer.h", "#include \"../inner.h\"");
  const fs::path inner = scratch.write("a/include/inner.h", "#define V 1");
  const std::string first = id_in("a");
  fs::copy(scratch / "a", scratch / "b", fs::copy_options::recursive);
  CHECK_EQ(id_in("b"), first);
  CHECK_EQ(engine.counters().compiles, 1);

  const auto time = fs::last_write_time(inner);
  scratch.write("a/include/inner.h", "#define V 2");
  fs::last_write_time(inner, time);
  CHECK_NE(id_in("a"), first);
  scratch.write("b/k.cu", "__global__ void k(int* p) { *p = 3; }");
  CHECK_NE(id_in("b"), first);
  CHECK_EQ(engine.counters().compiles, 3);
}

TEST_CASE("toolkit headers resolve and decoys in the working directory do not") {
  const Scratch scratch;
  for (const char* name : {"mma.h", "cooperative_groups.h", "cuda_bf16.h", "sibling.h", "cstdint",
                           "climits", "only_here.h"}) {
    scratch.write(name, "#error decoy");
  }
  scratch.write("src/sibling.h", "#include \"cstdint\"");
  scratch.write("src/k.cu",
                "#include \"sibling.h\"\n#include \"mma.h\"\n#include "
                "<cooperative_groups.h>\n__global__ void k(T*) {}");
  CHECK_EQ(run_probe(scratch, {"file=src/k.cu"}).err, "");
  CHECK_HAS(run_probe(scratch, {"string=#include \"only_here.h\""}).err, "cannot open source file");
  scratch.write("prelude.cuh", "#error decoy");
  CHECK_EQ(run_probe(scratch, {"launch=64"}).err, "");
}

TEST_CASE("the bytes that were hashed are the bytes that are compiled") {
  const Scratch scratch;
  const fs::path header = scratch.write("v.h", "constexpr int v = 1;");
  const std::string source = formatted(
      "#include \"{}\"\n#if __has_include(\"{}\")\n#error late\n#endif\n"
      "static_assert(v == 1); __global__ void k() {{}}",
      header.string(), (scratch / "late.h").string());
  const Kernel kernel = Engine(scratch.config()).kernel(source, "k");
  scratch.write("v.h", "#error edited");
  scratch.write("late.h", "");
  CHECK_NOTHROW(kernel.compile("sm_90"));
}

TEST_CASE("headers with one name stay apart and one header with two names stays one") {
  const Scratch scratch;
  scratch.write("a/util.h", "#pragma once\n#include \"../b/util.h\"\nstruct A {};");
  scratch.write("b/util.h",
                "\xEF\xBB\xBF#pragma once\r\n#include \"../a/util.h\"\r\nstruct B {};\r\n");
  fs::create_directory_symlink("a", scratch / "link");
  const fs::path file = scratch.write("k.cu", R"(
    #include "a/util.h"
    #include "link/util.h"
    #include "b/util.h"
    #include <text/util.h>
    #ifdef _WIN32
    #include <windows.h>
    #endif
    __global__ void k(A, B, C) {})");
  const KernelOptions options{
      .headers = {{"text/util.h", "#include \"c.h\""}, {"text/c.h", "struct C {};"}}};
  CHECK_NOTHROW(
      Engine(scratch.config()).kernel(Source::from_file(file), "k", {}, options).compile("sm_90"));
}

TEST_CASE("namesakes are numbered in turn and conditions keep their lines") {
  KernelOptions options;
  std::string source;
  for (int i = 0; i < 3; ++i) {
    options.headers[formatted("{}/util.h", i)] =
        formatted("#if A{0}\n#endif\n\n#if B{0}\n#endif", i);
    source += formatted("#include <{}/util.h>\n", i);
  }
  const SourceTree tree = read_source_tree(source, options);
  std::vector<std::string> names;
  for (const SourceFile& file : tree.files) names.push_back(file.name);
  CHECK_EQ(join(names, " "), "kernel.cu util.h 2/util.h 3/util.h");
  CHECK_HAS(tree.preprocessor_names.at("A1"), "1/util.h(1)");
  CHECK_HAS(tree.preprocessor_names.at("B2"), "2/util.h(4)");
}

TEST_CASE("NVRTC sees few files of one name and a manifest names them the same") {
  KernelOptions options;
  std::string source;
  for (int i = 0; i < 100; ++i) {
    const std::string name = i == 7 ? "40-util.h" : formatted("{}/util.h", i);
    options.headers[name] = formatted("struct A{} {{}};", i);
    source += formatted("#include <{}>\n", name);
  }
  source += "__global__ void k(A7, A40, A99) {}";
  const auto is_namesake = [](const SourceFile& file) {
    return fs::path(file.name).filename() == "util.h";
  };
  CHECK_EQ(std::ranges::count_if(read_source_tree(source, options).files, is_namesake), 32);
  const std::string json = Manifest().add_kernel(source, "k", {}, options).to_json();
  CHECK(Manifest::from_json(json).to_json() == json);
  const Scratch scratch;
  CHECK_NOTHROW(Engine(scratch.config()).kernel(source, "k", {}, options).compile("sm_90"));
}

TEST_CASE("a source has what nvcc gives it unasked") {
  const Engine engine({.cache_size = 0, .nvrtc = Config::from_environment().nvrtc});
  for (const char* source : {
           "static_assert(-INFINITY < 0 && NAN != NAN && HUGE_VALF > MAXFLOAT);",
           "static_assert(M_PI > 3.14159 && M_SQRT1_2f < 0.71f && sizeof M_LN2f == 4);",
           "static_assert(INT_MAX == RAND_MAX && sizeof(int64_t) + sizeof(ssize_t) + sizeof(uint) "
           "== 20);",
           "float f(float x) { return std::min(std::exp(x), std::numeric_limits<float>::max()); }",
           "#if INT_MAX < 40000 || CUDART_VERSION < 12000 || !defined(INFINITY)\n#error\n#endif",
           // A source that was written for NVRTC declares some itself.
           "typedef unsigned long uint64_t; constexpr float FLT_MAX = 3e38f; static_assert(FLT_MAX "
           "< INFINITY);",
           "constexpr float M_PI = 3, INFINITY = 4; static_assert(M_PI + INFINITY == 7);",
           "#ifndef M_PI\n#define M_PI 3\n#endif\nstatic_assert(M_PI == 3);",
       }) {
    INFO(std::string(source));
    CHECK_EQ(
        engine.kernel(formatted("{}\n__global__ void k() {{}}", source), "k").compile("90").log,
        "");
  }
  CHECK_ERROR(
      engine.kernel("__global__ void k(float* p) {\n*p = INFINITY + oops; }", "k").compile("90"),
      compile, "kernel.cu(2)", "\"oops\" is undefined", "1 error");
}

TEST_CASE("isnan and its kin give bool") {
  const Engine engine({.cache_size = 0, .nvrtc = Config::from_environment().nvrtc});
  const auto all = [](std::string_view prefix) {
    std::string text;
    for (const char* name : {"isnan", "isinf", "isfinite", "signbit"}) {
      for (const char* value : {"1.f", "1.0", "1"})
        text += formatted("static_assert(sizeof pick({}{}({})) == 1);\n", prefix, name, value);
    }
    return text;
  };
  const std::string toolkit =
      "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n#include <cuda/std/cmath>\n"
      "bool f(half x, nv_bfloat16 y) { return __hisnan(x) || __hisinf(y); }\n"
      "#if __CUDACC_VER_MAJOR__ >= 13  // CUDA 12.4 has no overload for half.\n"
      "bool g(half x) { return cuda::std::isnan(x); }\n#endif\n";
  for (const std::string& source : std::vector<std::string>{
           all("") + all("::"),
           all("std::") + "static_assert(sizeof pick(isnan(1.0L)) == 1);",
           "#include <cmath>\nusing namespace std;\n" + all("") + all("std::"),
           toolkit + "#include <math.h>\n" + all("") + all("std::") + all("cuda::std::"),
           "#define IS(what) is##what\nstatic_assert(sizeof pick(IS(nan)(1.f)) == 1);",
           "#ifdef _MSC_VER\n#define isnan _isnan\n#endif\n" + all(""),
           // A source's own overloads and macros stay its own.
           "struct Two {}; short isnan(Two); static_assert(sizeof isnan(Two()) == 2);\n" + all(""),
           "template <class T> short isinf(T); static_assert(sizeof isinf(1) == 2);",
           "#ifndef isnan\n#define isnan(x) 7\n#endif\nstatic_assert(isnan(0) == 7);",
           "#define signbit(x) 7\nstatic_assert(signbit(0) == 7);",
       }) {
    INFO(source);
    const std::string text =
        formatted("char pick(bool); int pick(int);\n{}\n__global__ void k() {{}}", source);
    CHECK_EQ(engine.kernel(text, "k").compile("90").log, "");
  }
  const char* named = "namespace ops { __global__ void isnan(float* p) { *p = ::isnan(*p); } }";
  CHECK_EQ(engine.kernel(named, "ops::isnan").compile("90").log, "");
  const char* by_flag = "static_assert(sizeof TEST(1.f) == 1); __global__ void k() {}";
  CHECK_EQ(
      engine.kernel(by_flag, "k", {}, {.flags = {"-DTEST=isinf", "-DNone=0"}}).compile("90").log,
      "");
}

TEST_CASE("a header is not found by its file name alone") {
  const Scratch scratch;
  const KernelOptions options{.headers = {{"lib/mma.h", "#pragma once\nstruct Mine {};"}}};
  const char* source =
      "#include \"lib/mma.h\"\n#include \"mma.h\"\n__global__ void k(Mine, nvcuda::wmma::layout_t) "
      "{}";
  CHECK_NOTHROW(Engine(scratch.config()).kernel(source, "k", {}, options).compile("sm_90"));
}

TEST_CASE("a computed include compiles but is never cached") {
  const Scratch scratch;
  const Engine engine(scratch.config());
  const fs::path file =
      scratch.write("k.cu", "#define H \"v.h\"\n#include H\n__global__ void k() {}");
  scratch.write("v.h", "#include <cstdint>");
  CHECK_HAS(stderr_of([&] { engine.kernel(Source::from_file(file), "k").preload(); }), "not cached",
            "k.cu(2)");
  CHECK(scratch.files("cache", ".fjk").empty());
  scratch.write("v.h", "#error edited");
  CHECK_ERROR(engine.kernel(Source::from_file(file), "k").preload(), compile, "edited");
}

}  // namespace fusejit::test
