#include <nlohmann/json.hpp>

#include "tests/helpers.hpp"

namespace fusejit::test {

TEST_CASE("doctor describes a healthy machine") {
  const Scratch scratch;
  const Result result = run_cli(scratch, {"doctor"});
  CHECK_EQ(result.code, 0);
  CHECK_HAS(result.out, "supports CUDA 13.0", "2: Stand-in GPU, sm_86", "libnvrtc", "found by",
            "0 kernels", "FUSEJIT_COMPILE");
  CHECK(scratch.files("").empty());
}

TEST_CASE("doctor gives a fix for each problem") {
  const Scratch scratch;
  const auto expect = [&](const Environment& environment, const std::string& status,
                          const std::string& text) {
    const Result result = run_cli(scratch, {"doctor", "--json"}, environment);
    const auto report = nlohmann::json::parse(result.out);
    CHECK_EQ(result.code, status == "error" ? 1 : 0);
    CHECK_EQ(report.at("ok").get<bool>(), status != "error");
    std::string found;
    for (const auto& check : report.at("checks")) {
      CHECK_EQ(check.at("status") == "ok", check.at("fix").get<std::string>().empty());
      if (check.at("status") == status) found += check.dump();
    }
    CHECK_HAS(found, text);
  };
  expect({{"STAND_IN_NO_DEVICES", "1"}}, "warning", "nvidia-smi");
  expect({{"STAND_IN_CUDA_VERSION", "11080"}}, "error", "Upgrade the driver");
  expect({{"FUSEJIT_NVRTC", "/none"}}, "error", "pip install");
  expect({{"FUSEJIT_NVRTC", "/none"}, {"FUSEJIT_COMPILE", "off"}}, "warning", "compiling is off");
  expect({{"FUSEJIT_CUBLASLT", "/none"}}, "warning", "set FUSEJIT_CUBLASLT");
  expect({{"FUSEJIT_NCCL", "/none"}}, "warning", "cannot cross machines");
  expect({{"FUSEJIT_CACHE_SIZE", "big"}}, "error", "not a size");
  expect({{"FUSEJIT_CACHEDIR", "x"}}, "warning", "rename it to FUSEJIT_CACHE_DIR");
  CHECK_FALSE(contains(run_cli(scratch, {"doctor"}, {{"FUSEJIT_EXTENSION_ROUTES", "nvcc"}}).out,
                       "no such variable"));
  expect({{"FUSEJIT_CACHE_DIR", "/dev/null/x"}}, "warning", "not a writable folder");
  run_probe(scratch, {"launch=8"});
  scratch.write(scratch.files("cache", ".fjk").at(0), "junk");
  expect({}, "warning", "verify --repair");
  fs::permissions(scratch / "cache", fs::perms::all);
  expect({}, "warning", "every user can write");
}

}  // namespace fusejit::test
