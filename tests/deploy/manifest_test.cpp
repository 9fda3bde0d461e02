#include <cmath>

#include "deploy/job.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

std::vector<std::string> ids_of(const Manifest& manifest) {
  std::vector<std::string> ids;
  for (const Job& job : jobs_for(manifest, {{90}})) ids.push_back(hex(job.request().key.id()));
  return ids;
}

std::string with_op(const std::string& members) {
  return R"({"version": 1, "ops": [{"op": "rms_norm", )" + members + "}]}";
}

std::string with_params(const std::string& params) {
  return R"({"version": 1, "kernels": [{"source": "", "entry": "k", "params": )" + params + "}]}";
}

std::string numbers(int count) {
  std::vector<std::string> list;
  for (int i = 1; i <= count; ++i) list.push_back(std::to_string(i));
  return '[' + join(list, ",") + ']';
}

}  // namespace

TEST_CASE("a list means every combination and repeats count once") {
  const Manifest manifest = Manifest::from_json(
      with_op(R"("hidden": [64, 128, 64], "dtype": ["bf16", "fp16"], "eps": 1e-5)"));
  CHECK_EQ(manifest.size(), 4);
  CHECK(ids_of(manifest) ==
        ids_of(Manifest().add_op("rms_norm eps = 0.00001 dtype=half,bf16 hidden=128, 64")));
  CHECK_EQ(
      Manifest::from_json(with_params(R"([{"A": [1, 2], "B": [true, false]}, {"A": 3}])")).size(),
      5);
}

TEST_CASE("manifests are read as people save them") {
  const Scratch scratch;
  const std::string plain =
      "{\"version\": 1,\n\"arch\": \"sm_90\",\n\"ops\": [{\"op\": \"rms_norm\", \"hidden\": 64, "
      "\"dtype\": \"bf16\", \"eps\": 1e-5}]}\n";
  std::string little = "\xFF\xFE", big = "\xFE\xFF";
  for (const char c : plain) {
    little += {c, '\0'};
    big += {'\0', c};
  }
  const auto respelled = [&](const char* from, const char* to) {
    return replace_all(plain, from, to);
  };
  for (const std::string& text :
       {"\xEF\xBB\xBF" + plain, respelled("\n", "\r\n"), little, big,
        respelled("\n", " // note\n/* , */"), respelled("bf16", "bfloat16"),
        respelled("bf16", "torch.bfloat16"), respelled("\"sm_90\"", "90"),
        respelled("\"sm_90\"", "[9.0]"), respelled("sm_90", "SM_90"), respelled("64", "\"64\""),
        respelled("64", "64.0"), respelled("1e-5", "\" 0.00001\""), respelled(": 1,", ": \"1\","),
        respelled("\"op\"", R"("comment": "x", "weight": "True", "op")")}) {
    CHECK_EQ(Manifest::from_file(scratch.write("m.json", text)).to_json(),
             Manifest::from_json(plain).to_json());
  }
}

TEST_CASE("UTF-32 and UTF-16 without a mark get an error that says to save as UTF-8") {
  const Scratch scratch;
  struct Encoding {
    std::string mark;
    std::size_t zeros_before, zeros_after;
  };
  for (const auto& [mark, before, after] : {Encoding{"", 0, 1},
                                            {"", 1, 0},
                                            {"", 0, 3},
                                            {"", 3, 0},
                                            {{"\xFF\xFE\0\0", 4}, 0, 3},
                                            {{"\0\0\xFE\xFF", 4}, 3, 0}}) {
    std::string bytes = mark;
    for (const char c : std::string(R"({"version": 1})"))
      bytes += std::string(before, '\0') + c + std::string(after, '\0');
    const char* advice = "save it as UTF-8";
    CHECK_ERROR(Manifest::from_file(scratch.write("m.json", bytes)), invalid_argument, "m.json",
                advice);
    CHECK_ERROR(Manifest::from_model(scratch.write("config.json", bytes)), invalid_argument,
                advice);
    CHECK_ERROR(Source::from_file(scratch.write("k.h", bytes)), invalid_argument, "k.h", advice);
    CHECK_ERROR(
        Manifest().add_kernel("#include <k.h>", "k", {}, {.include_dirs = {scratch.path()}}),
        invalid_argument, "k.h", advice);
  }
}

TEST_CASE("a wrong manifest is refused with the file and the place and the likely name") {
  const Scratch scratch;
  const auto refused = [&](const std::string& text, const std::string& message) {
    CHECK_ERROR(Manifest::from_file(scratch.write("m.json", text)), invalid_argument,
                "m.json" + message);
  };
  refused("{\"version\": 1,\n\"ops\": [\n{\"op\": \"rmsnorm\"}]}",
          ":3: ops[0].op: unknown op 'rmsnorm'; did you mean 'rms_norm'?");
  refused(with_op("\n\"hiden\": 1\n"),
          ":2: ops[0].hiden: unknown rms_norm parameter 'hiden'; did you mean 'hidden'?");
  refused(with_op("\"dtype\": [\"bf16\",\n\n\"bf61\"]"),
          ":3: ops[0].dtype[1]: unknown dtype 'bf61'; did you mean 'bf16'?");
  refused(with_op(R"("hidden": 8)"), ":1: ops[0]: rms_norm needs the parameter dtype");
  refused(with_op(R"("hidden": [], "dtype": "bf16")"), ":1: ops[0]: hidden has no value");
  refused(with_op(R"("hidden": [[8]])"),
          ":1: ops[0].hidden[0]: expected a string, number or boolean");
  refused(with_op(R"("hidden": "4,096")"), ":1: ops[0].hidden: '4,096' is not a whole number");
  refused(with_op(R"("hidden": 8, "hidden": 9)"), ":1: the key \"hidden\" is given twice");
  refused(R"({"version": 1, "arch": ["sm_91"]})",
          ":1: arch[0]: unknown architecture 'sm_91'; did you mean 'sm_90'?");
  refused(R"({"version": 1, "kernel": []})",
          ":1: kernel: unknown key 'kernel'; did you mean 'kernels'?");
  refused(R"({"version": 0})", ":1: version: this fusejit reads versions 1 and 2, not 0");
  CHECK_ERROR(Manifest::from_json(R"({"version": 3, "new": []})"), format, "1 and 2, not 3");
  refused(R"({"ops": []})", ":1: a manifest starts with");
  refused("[]", ":1: expected an object");
  refused("", ":1: column 1: ");  // The JSON library's versions word this differently.
  refused("{\"version\": 1,\n  \"ops\": [1,]}", ":2: column 13: syntax error");
  refused(R"({"version": 1e999})", ":1: number overflow");
  refused(std::string("{\"version\": 1}\0x", 16), ": it holds a null");
  refused(R"({"version": 1, "kernels": [{"entry": "k"}]})",
          ":1: kernels[0]: a kernel needs either");
  refused(R"({"version": 1, "kernels": [{"entry": "k", "file": "gone.cu"}]})",
          ":1: kernels[0].file: cannot open");
  refused(with_params(R"({"S": "hello"})"), ":1: kernels[0].params.S: unknown dtype 'hello'");
  refused(with_params(R"({"N": 9223372036854775808})"),
          ":1: kernels[0].params.N: an integer parameter must fit");
  refused(with_params(R"({"a b": 1})"), ":1: kernels[0].params: the parameter name");
}

TEST_CASE("the limits on size and nesting and combinations hold") {
  const Scratch scratch;
  const fs::path huge = scratch.write("huge.json", "");
  fs::resize_file(huge, std::uint64_t{1} << 36);
  CHECK_ERROR(Manifest::from_file(huge), io, "the limit is 67108864");
  CHECK_ERROR(Manifest::from_file("/dev/zero"), io, "not a regular file");
  CHECK_ERROR(Manifest::from_json(std::string(1'000'000, '[')), invalid_argument, "over 16 levels");
  const std::string wide = formatted(R"("dtype": "bf16", "hidden": {0}, "eps": {0})", numbers(300));
  CHECK_ERROR(Manifest::from_json(with_op(wide + R"(, "weight_offset": )" + numbers(300))),
              invalid_argument, "100000 combinations");
  CHECK_ERROR(Manifest::from_json(with_op(wide + R"(}, {"op": "rms_norm", )" + wide)),
              invalid_argument, "ops[1]", "100000 combinations");
}

TEST_CASE("a kernel's values take their types from their form") {
  const Manifest written = Manifest::from_json(with_params(
      R"({"A": 1, "B": "2", "C": 0.5, "D": {"fp32": 0.1}, "E": "torch.float16", "F": {"string": "bf16"}, "G": true, "H": 1.0})"));
  const Params params{{"A", 1},           {"B", 2},      {"C", 0.5},  {"D", 0.1f},
                      {"E", DType::fp16}, {"F", "bf16"}, {"G", true}, {"H", 1.0}};
  CHECK(ids_of(written) == ids_of(Manifest().add_kernel("", "k", params)));
}

TEST_CASE("a written manifest stands alone and gives the same kernels") {
  Manifest manifest;
  std::string text;
  {
    const Scratch scratch;
    scratch.write("a/util.h",
                  "#include \"../b/util.h\"\n#include \"/nowhere.h\"\n#include \"util2.h\"");
    scratch.write("b/util.h", "// caf\xE9\r\n#include \"../my k.cu\"\n");
    scratch.write("inc/util2.h", "#include \"util.h\"\n#include \"mma.h\"");
    scratch.write("my k.cu", "#include \\\n\"a/util.h\"\n#include <text.h>\n\n");
    scratch.write(
        "m.json",
        R"({"version": 1, "arch": [90, 80], "kernels": {"file": "my k.cu", "entry": "k<N>", "params": {"N": [1, 2]},
        "include_dirs": "inc", "headers": {"text.h": ["a", "b"]}, "flags": ["-DA=\"b\""], "arch_specific": true}})");
    manifest = Manifest::from_file(scratch / "m.json");
    manifest.add_op("rms_norm hidden=8 dtype=fp16 eps=1.0000001e-5,1e-45,3e38 weight=false");
    manifest.add_kernel("", "k",
                        {{"A", -0.0f},
                         {"B", INFINITY},
                         {"C", -std::nan("5")},
                         {"D", 7.038531e-26f},
                         {"E", 5e-324},
                         {"F", INT64_MIN},
                         {"G", std::string("\0\xFF\n", 3)},
                         {"H", 3.0},
                         {"I", DType::boolean},
                         {"J", 1e20}});
    text = manifest.to_json();
    CHECK_FALSE(contains(text, scratch.path().string()));
  }
  CHECK(ids_of(Manifest::from_json(text)) == ids_of(manifest));
  CHECK_EQ(Manifest::from_json(text).to_json(), text);
  CHECK_EQ(text.find("\"entry\": \"k<N>\""), text.rfind("\"entry\": \"k<N>\""));
}

TEST_CASE("a manifest is written with a line for each set of parameters and line of source") {
  const std::string text = R"({
  "version": 1,
  "arch": ["sm_80", "sm_90"],
  "ops": [],
  "kernels": [
    {
      "entry": "k",
      "params": [
        {"A": {"fp64": "-0"}, "B": 9223372036854775807, "C": true, "D": {"string": "a,\nb"}},
        {"A": {"fp32": 0.1}, "B": {"fp64": 3}, "C": {"fp32": "-inf"}, "D": {"string": {"hex": "ff"}}},
        {}
      ],
      "flags": ["-DX", "-DY"],
      "arch_specific": true,
      "name": "kernel.cu",
      "source": [
        "#include \"/dev/null/fusejit/k.h\"",
        {"hex": "2f2fe9"}
      ],
      "headers": {
        "/dev/null/fusejit/k.h": [
          ""
        ]
      }
    }
  ]
}
)";
  CHECK_EQ(Manifest::from_json(text).to_json(), text);
}

TEST_CASE("the library warms and preloads in the background") {
  const Scratch scratch;
  const Engine engine(scratch.config());
  Manifest manifest = Manifest().add_op("rms_norm hidden=8,16 dtype=bf16").add_arch("sm_90");
  auto loading = preload_async(engine, manifest);
  auto warming = warm_async(engine, manifest.add_kernel("not C++", "k"));
  loading.get();
  const WarmReport report = warming.get();
  CHECK_EQ(report.compiled + report.cached, 4);
  CHECK_HAS(report.failures.at(0).message, "kernel.cu(1)");
  CHECK_EQ(engine.counters().compiles, 4);
  CHECK_ERROR(preload_async(engine, manifest).get(), compile, "kernel.cu(1)");
}

}  // namespace fusejit::test
