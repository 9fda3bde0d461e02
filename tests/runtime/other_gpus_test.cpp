// A GPU or a driver that does not match the first NVRTC found.
#include <cstdlib>
#include <utility>

#include "jit/toolchain.hpp"
#include "tests/helpers.hpp"
#include "tests/runner.hpp"

namespace fusejit::test {

TEST_CASE("a GPU that is newer than NVRTC gets the newest architecture that it runs") {
  if (std::getenv("FUSEJIT_NVRTC") != nullptr) SKIP("the NVRTC that is chosen may lack sm_100");
  const Scratch scratch;
  const Environment newer{{"STAND_IN_ARCH", "109"}, {"FUSEJIT_RECORD", scratch / "used.json"}};
  const std::vector<std::string> steps{"launch=64", "string=__global__ void k(char*) {}"};
  CHECK_HAS(run_probe(scratch, steps, newer).out, "compiles=2");
  CHECK_HAS(run_probe(scratch, steps, newer).out, "compiles=0 disk_hits=2");
  CHECK_HAS(run_cli(scratch, {"cache", "ls"}).out, "sm_10");
  CHECK_EQ(run_cli(scratch, {"doctor"}, newer).code, 0);
  CHECK_EQ(run_cli(scratch, {"warm", "used.json"}, newer).code, 0);
  CHECK_EQ(run_cli(scratch, {"pack", "used.json", "-o", "k.fjb"}, newer).code, 0);
  CHECK_HAS(run_probe(scratch, steps,
                      {{"STAND_IN_ARCH", "109"},
                       {"FUSEJIT_BUNDLES", scratch / "k.fjb"},
                       {"FUSEJIT_COMPILE", "off"}})
                .out,
            "bundle_hits=2");
  CHECK_HAS(run_probe(scratch, {"launch=64"}, {{"STAND_IN_ARCH", "190"}}).err,
            "cannot compile for sm_190");
}

TEST_CASE("a CUDA 12 driver passes over NVRTC 13 for a later NVRTC 12") {
  const auto real = find_toolchain(Config::from_environment().nvrtc).id;
  if (std::pair(real.major, real.minor) < std::pair(12, 9))
    SKIP("this NVRTC cannot pose as a later one, since it lacks --no-cache");
  const Scratch scratch;
  for (const char* version : {"12", "13"}) {
    const fs::path folder = scratch / version / "lib";
    const Toolchain copy = find_toolchain(copy_nvrtc(folder));
    fs::rename(copy.library, folder / formatted("libnvrtc.so.{}", version));
    fs::copy(copy.builtins, folder / formatted("libnvrtc-builtins.so.{}.99", version));
  }
  Environment environment{{"CONDA_PREFIX", scratch / "13"},
                          {"CUDA_HOME", scratch / "12"},
                          {"FUSEJIT_NVRTC", ""},
                          {"PYTHONPATH", ""},
                          {"VIRTUAL_ENV", ""},
                          {"PATH", ""},
                          {"HOME", ""}};
  CHECK_HAS(run_cli(scratch, {"doctor"}, environment).out, "NVRTC 13.99 at");
  environment["STAND_IN_CUDA_VERSION"] = "12080";
  CHECK_HAS(run_cli(scratch, {"doctor"}, environment).out, "NVRTC 12.99 at");
  // Warming chooses as a launch does, and still leaves CUDA for the child to initialise.
  CHECK_HAS(run_probe(scratch, {"warm=64", "fork", "launch=64"}, environment).out,
            "compiles=2 disk_hits=1");
  CHECK_HAS(run_probe(scratch, {"launch=72"}, environment).out, "compiles=1");

  // Both in one folder.
  fs::copy(scratch / "12/lib", scratch / "13/lib",
           fs::copy_options::skip_existing | fs::copy_options::recursive);
  environment["CUDA_HOME"] = "";
  CHECK_HAS(run_cli(scratch, {"doctor"}, environment).out, "NVRTC 12.99 at");
}

}  // namespace fusejit::test
