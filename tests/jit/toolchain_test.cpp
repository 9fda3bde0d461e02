#include "jit/toolchain.hpp"

#include "tests/helpers.hpp"

namespace fusejit::test {

TEST_CASE("built-ins compile with NVIDIA's wheel alone") {
  const Scratch scratch;
  const fs::path folder = scratch / "venv/lib/python3.12/site-packages/nvidia/cu13/lib";
  const fs::path library = copy_nvrtc(folder);
  const Result result = run_probe(scratch, {"launch=64"},
                                  {{"VIRTUAL_ENV", scratch / "venv"},
                                   {"FUSEJIT_NVRTC", ""},
                                   {"PYTHONPATH", ""},
                                   {"CUDA_HOME", ""}});
  CHECK_HAS(result.out, "compiles=1", library, folder / "libnvrtc-builtins");
  for (const std::string& line : split(result.out, "\n")) {
    if (contains(line, "libnvrtc")) CHECK_HAS(line, folder);
  }
}

TEST_CASE("without NVRTC the error lists where it looked") {
  const Scratch scratch;
  scratch.write("junk/libnvrtc.so.13", std::string(100, 'x'));
  fs::create_directory(scratch / "empty");
  const fs::path old = copy_nvrtc(scratch / "old");
  const Toolchain copy = find_toolchain(old);
  fs::rename(old, scratch / "old/libnvrtc.so.12");
  fs::rename(copy.builtins, scratch / "old/libnvrtc-builtins.so.12.1");
  const std::vector<SearchPlace> places{
      {"pip", scratch / "empty"}, {"conda", scratch / "junk"}, {"system", scratch / "old"}};
  CHECK_ERROR(find_toolchain(places), no_compiler, "empty (pip): no NVRTC",
              "junk (conda): it is not a shared library",
              "old (system): NVRTC 12.1 is not supported", "pip install");

  // A setting is never second-guessed.
  CHECK_HAS(run_probe(scratch, {"launch=64"}, {{"FUSEJIT_NVRTC", scratch / "empty"}}).err,
            "rms_norm hidden=64", "empty (FUSEJIT_NVRTC)");
}

TEST_CASE("NVRTC is searched for in the documented order") {
  const Scratch scratch;
  const fs::path loaded = copy_nvrtc(scratch / "loaded");
  const fs::path pip = copy_nvrtc(scratch / "site/nvidia/cuda_nvrtc/lib");
  const fs::path conda = copy_nvrtc(scratch / "conda/lib");
  const fs::path home = copy_nvrtc(scratch / "toolkit/lib64");
  Environment environment{{"LD_PRELOAD", loaded},
                          {"PYTHONPATH", scratch / "site"},
                          {"CONDA_PREFIX", scratch / "conda"},
                          {"CUDA_HOME", scratch / "toolkit"},
                          {"FUSEJIT_NVRTC", ""},
                          {"VIRTUAL_ENV", ""},
                          {"PATH", ""},
                          {"HOME", ""},
                          {"ASAN_OPTIONS", "verify_asan_link_order=0"}};
  for (const auto& [variable, library] :
       std::vector<std::pair<std::string, fs::path>>{{"LD_PRELOAD", loaded},
                                                     {"PYTHONPATH", pip},
                                                     {"CONDA_PREFIX", conda},
                                                     {"CUDA_HOME", home}}) {
    CHECK_HAS(run_cli(scratch, {"doctor"}, environment).out, " at " + library.string());
    environment[variable] = "";
  }
}

TEST_CASE("a wheel's partial headers give way to a complete set") {
  const Scratch scratch;
  const Toolchain real = find_toolchain(Config::from_environment().nvrtc);
  const fs::path library = copy_nvrtc(scratch / "wheel/lib");
  const std::string version = formatted("#define CUDART_VERSION  {}090\n", real.id.major);
  scratch.write("wheel/include/cuda_runtime_api.h", version);
  for (const char* name : {"cuda_runtime_api.h", "crt/mma.h", "cccl/cuda/std/type_traits"}) {
    scratch.write(fs::path("toolkit/include") / name, version);
  }
  CHECK_HAS(
      run_cli(scratch, {"doctor"}, {{"FUSEJIT_NVRTC", library}, {"CUDA_HOME", scratch / "toolkit"}})
          .out,
      ".9 in " + (scratch / "toolkit/include").string());

  // Another library's header in that folder could change unnoticed, so it is not found there.
  scratch.write("toolkit/include/mylib.cuh", "__global__ void k(char*) {}");
  CHECK_HAS(run_probe(scratch, {"string=#include <mylib.cuh>"},
                      {{"FUSEJIT_NVRTC", library}, {"CUDA_HOME", scratch / "toolkit"}})
                .err,
            "\"mylib.cuh\"", "include_dirs");
}

}  // namespace fusejit::test
