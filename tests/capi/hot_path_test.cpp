#include "fusejit/fusejit.h"
#include "tests/helpers.hpp"
#include "tests/ops/allocations.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test::capi_tests {

TEST_CASE("a loaded op or kernel is set and launched from C without allocating") {
  const Scratch scratch;
  int failures = 0;
  const auto expect = [&](fusejit_status status) { failures += status != FUSEJIT_OK ? 1 : 0; };
  fusejit_config* config = nullptr;
  fusejit_engine* engine = nullptr;
  expect(fusejit_config_from_environment(&config));
  expect(fusejit_config_set(config, "cache_dir", (scratch / "cache").c_str()));
  expect(fusejit_engine_create(config, &engine));

  std::array<fusejit_call*, 2> calls{};  // One with its own kernel, and one that is generated.
  for (std::size_t i = 0; const char* name : {"rms_norm", "layer_norm"}) {
    const fusejit_op* op = nullptr;
    expect(fusejit_op_find(engine, name, &op));
    expect(fusejit_call_create(engine, op, &calls[i++]));
  }
  fusejit_source* source = nullptr;
  fusejit_kernel* kernel = nullptr;
  expect(fusejit_source_create("__global__ void k(float*) {}", nullptr, &source));
  expect(fusejit_kernel_create(engine, source, "k", &kernel));

  const auto run = [&](std::int64_t rows) {
    const std::array<std::int64_t, 2> shape{rows, 64};
    const fusejit_tensor x{reinterpret_cast<void*>(std::uintptr_t{1} << 40),
                           FUSEJIT_DEVICE_CUDA,
                           0,
                           2,
                           {FUSEJIT_DTYPE_FLOAT, 32, 1},
                           shape.data(),
                           nullptr,
                           0};
    for (fusejit_call* call : calls) {
      expect(fusejit_call_set_tensor(call, "x", &x));
      expect(fusejit_call_set_tensor(call, "out", &x));
      expect(fusejit_call_set_float(call, "eps", 1e-5f));
      expect(fusejit_call_run(call, nullptr, nullptr, 0));
    }
    const fusejit_launch_config launch = fusejit_launch_defaults();
    const fusejit_value argument{FUSEJIT_VALUE_TENSOR, &x, sizeof x};
    expect(fusejit_kernel_launch(kernel, &launch, &argument, 1));
  };
  run(2);
  stand_in::set_recording(false);
  const long before = allocations();
  const int launched = stand_in::launches();
  run(3);
  const long allocated = allocations() - before;
  stand_in::set_recording(true);
  CHECK_MESSAGE(failures == 0, std::string(fusejit_last_error()));
  CHECK_EQ(allocated, 0);
  CHECK_EQ(stand_in::launches(), launched + 3);

  fusejit_kernel_destroy(kernel);
  fusejit_source_destroy(source);
  for (fusejit_call* call : calls) fusejit_call_destroy(call);
  fusejit_engine_destroy(engine);
  fusejit_config_destroy(config);
}

}  // namespace fusejit::test::capi_tests
