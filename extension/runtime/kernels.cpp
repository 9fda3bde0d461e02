// Kernels that NVRTC built. The CUDA runtime takes a driver's kernel handle wherever it takes a
// __global__ function, so errors, attributes and streams behave as they do with nvcc's build.
#include <map>
#include <vector>

#include <fusejit/host_half.h>

#include "python.h"

namespace fusejit::kernels {
namespace {

using python::Object;

struct Kernel {
  const char* name;
  std::vector<std::int64_t> parameter_sizes;
  Object load = {};
  std::map<int, const void*> handles = {};  ///< By device.
};

struct Configuration {
  dim3 grid, block;
  std::size_t shared_bytes;
  cudaStream_t stream;
};

/// A stack, because a kernel's arguments may launch others.
thread_local std::vector<Configuration> configurations;

bool is_bound = false;
bool was_used_unbound = false;

std::map<const void*, Kernel>& by_stub() {
  static auto& kernels = *new std::map<const void*, Kernel>;
  return kernels;
}

/// The handle of the kernel that `function` stands for, or `function` itself if it is no stub.
const void* handle_of(const void* function) {
  was_used_unbound |= !is_bound;
  const auto found = by_stub().find(function);
  if (!is_bound || found == by_stub().end()) return function;
  int device = 0;
  aten::cuda::check_result(cudaGetDevice(&device));
  const void*& handle = found->second.handles[device];
  if (handle == nullptr) {
    handle = reinterpret_cast<const void*>(
        python::to_integer(python::call(found->second.load.get(), {std::int64_t{device}})));
  }
  return handle;
}

}  // namespace

bool enrol(const void* stub, const char* name, std::initializer_list<std::size_t> sizes) {
  return by_stub().emplace(stub, Kernel{name, {sizes.begin(), sizes.end()}}).second;
}

bool configure(dim3 grid, dim3 block, std::size_t shared_bytes, cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return false;
}

void launch_stub(const void* stub, const void* const* arguments) {
  TORCH_CHECK(!configurations.empty(), "a kernel was called without <<<...>>>");
  const auto [grid, block, shared_bytes, stream] = configurations.back();
  configurations.pop_back();
  // As with nvcc, a failure is left for cudaGetLastError.
  cudaLaunchKernel(stub, grid, block, const_cast<void**>(arguments), shared_bytes, stream);
}

}  // namespace fusejit::kernels

void fusejit::python::bind_kernels(PyObject* enrol) {
  for (auto& [stub, kernel] : kernels::by_stub()) {
    kernel.load =
        call(enrol, {std::string_view(kernel.name), aten::IntArrayRef(kernel.parameter_sizes)});
  }
  TORCH_CHECK(!kernels::was_used_unbound || kernels::by_stub().empty(),
              "a static initializer uses a kernel");
  kernels::is_bound = true;
}

// The linker sends calls of f to __wrap_f, and those of __real_f to f.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FUSEJIT_WRAP(name, parameters, ...)         \
  extern "C" cudaError_t __real_##name parameters;  \
  extern "C" cudaError_t __wrap_##name parameters { \
    kernel = fusejit::kernels::handle_of(kernel);   \
    return __real_##name(__VA_ARGS__);              \
  }
FUSEJIT_WRAP(cudaLaunchKernel,
             (const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
              cudaStream_t stream),
             kernel, grid, block, arguments, shared, stream)
FUSEJIT_WRAP(cudaLaunchCooperativeKernel,
             (const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
              cudaStream_t stream),
             kernel, grid, block, arguments, shared, stream)
FUSEJIT_WRAP(cudaLaunchKernelExC,
             (const cudaLaunchConfig_t* config, const void* kernel, void** arguments), config,
             kernel, arguments)
FUSEJIT_WRAP(cudaFuncSetAttribute, (const void* kernel, cudaFuncAttribute attribute, int value),
             kernel, attribute, value)
FUSEJIT_WRAP(cudaFuncGetAttributes, (cudaFuncAttributes * attributes, const void* kernel),
             attributes, kernel)
FUSEJIT_WRAP(cudaOccupancyMaxActiveBlocksPerMultiprocessor,
             (int* blocks, const void* kernel, int threads, size_t shared), blocks, kernel, threads,
             shared)
FUSEJIT_WRAP(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
             (int* blocks, const void* kernel, int threads, size_t shared, unsigned flags), blocks,
             kernel, threads, shared, flags)
FUSEJIT_WRAP(cudaOccupancyMaxActiveClusters,
             (int* clusters, const void* kernel, const cudaLaunchConfig_t* config), clusters,
             kernel, config)
// NOLINTEND(bugprone-macro-parentheses)
