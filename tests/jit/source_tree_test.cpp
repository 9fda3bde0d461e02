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
  for (int round = 0; round < 20000; ++round) {
    std::string text = round % 2 == 0 ? "#include" : "";
    for (auto n = random() % 12; n > 0; --n) text += pieces[random() % pieces.size()];
    for (const auto& include : scan_directives(text).includes) {
      REQUIRE_EQ(text.at(include.begin), include.angled ? '<' : '"');
      REQUIRE_EQ(text.at(include.end - 1), include.angled ? '>' : '"');
    }
  }
}

TEST_CASE("J7: the id follows the contents of nested headers and not their times or places") {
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

TEST_CASE("J7: toolkit headers resolve and decoys in the working directory do not") {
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
