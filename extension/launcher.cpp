// Connects host halves to the kernels and variables that NVRTC built, which are linked in beside
// them. The CUDA runtime takes a kernel's handle wherever it takes a __global__ function, so
// errors, attributes and streams behave as they do with nvcc's build.
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include <fusejit/host_half.h>

namespace fusejit::kernels {

struct Binary {
  const void* code;  ///< A cubin, or PTX. It is null after the last binary.
  const char* target;
  const char* runs_on;  ///< A '1' at the index of each architecture that runs it, such as 90.
  const char* names;    ///< The host's name and the symbol of each thing in it, then an empty name.
};

/// The best target comes first.
extern "C" const Binary fusejit_binaries[];

namespace {

constexpr int most_devices = 128;

/// A kernel or a variable.
struct Enrolled {
  std::string name;
  std::atomic<void*> handles[most_devices] = {};
  std::size_t bytes = 0;
};

struct Configuration {
  dim3 grid, block;
  std::size_t shared_bytes;
  cudaStream_t stream;
};

/// A stack, because a kernel's arguments may launch others.
thread_local std::vector<Configuration> configurations;

/// By the address of its stub, or of the host's copy. It is filled as the library loads.
std::map<const void*, Enrolled>& enrolled_at() {
  static auto& all = *new std::map<const void*, Enrolled>;
  return all;
}

void check(cudaError_t result) {
  if (result != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(result));
}

const char* symbol_in(const Binary& binary, const std::string& name) {
  const auto next = [](const char* text) { return text + std::strlen(text) + 1; };
  for (const char* at = binary.names; *at != '\0'; at = next(next(at))) {
    if (name == at) return next(at);
  }
  return nullptr;
}

/// The library that has `name` for this device, and its symbol there.
std::pair<cudaLibrary_t, const char*> locate(const std::string& name, int device) {
  static auto& libraries = *new std::map<const Binary*, cudaLibrary_t>;
  int major = 0, minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  const int arch = 10 * major + minor;
  std::string built;
  for (const Binary* binary = fusejit_binaries; binary->code != nullptr; ++binary) {
    const char* symbol = symbol_in(*binary, name);
    if (symbol == nullptr) continue;
    built += (built.empty() ? "" : " and ") + std::string(binary->target);
    if (binary->runs_on[arch] != '1') continue;
    cudaLibrary_t& library = libraries[binary];
    if (library == nullptr)
      check(cudaLibraryLoadData(&library, binary->code, nullptr, nullptr, 0, nullptr, nullptr, 0));
    return {library, symbol};
  }
  throw std::runtime_error("the extension was built for " + built + ", and device " +
                           std::to_string(device) + " is sm_" + std::to_string(arch) +
                           "; add it to TORCH_CUDA_ARCH_LIST, or unset that");
}

/// A kernel's handle or a variable's address on the current device. Null if nvcc built it.
void* resolve(const void* address, bool is_kernel) {
  const auto found = enrolled_at().find(address);
  if (found == enrolled_at().end()) return nullptr;
  Enrolled& thing = found->second;
  int device = 0;
  check(cudaGetDevice(&device));
  if (device >= most_devices) throw std::runtime_error("there are too many devices");
  void* handle = thing.handles[device].load(std::memory_order_acquire);
  if (handle != nullptr) return handle;

  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto [library, symbol] = locate(thing.name, device);
  if (is_kernel) {
    cudaKernel_t kernel = nullptr;
    check(cudaLibraryGetKernel(&kernel, library, symbol));
    handle = kernel;
  } else {
    check(cudaLibraryGetGlobal(&handle, &thing.bytes, library, symbol));
  }
  thing.handles[device].store(handle, std::memory_order_release);
  return handle;
}

const void* handle_of(const void* function) {
  const void* handle = resolve(function, true);
  return handle != nullptr ? handle : function;
}

/// Gives `copy` the address of a variable's bytes from `offset` on.
template <class Copy>
cudaError_t within(const void* variable, std::size_t offset, std::size_t count, Copy copy) {
  char* start = static_cast<char*>(resolve(variable, false));
  const std::size_t bytes = enrolled_at().at(variable).bytes;
  // A null result makes the runtime note an invalid value, as it does for its own variables.
  if (offset > bytes || count > bytes - offset) return cudaGetDevice(nullptr);
  return copy(start + offset);
}

}  // namespace

bool enrol(const void* stub, const char* name) {
  enrolled_at()[stub].name = name;
  return true;
}

bool enrol_variable(const volatile void* copy, int unit, const char* name) {
  return enrol(const_cast<const void*>(copy), (std::to_string(unit) + ' ' + name).c_str());
}

bool configure(dim3 grid, dim3 block, std::size_t shared_bytes, cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return false;
}

void launch_stub(const void* stub, const void* const* arguments) {
  if (configurations.empty()) throw std::runtime_error("a kernel was called without <<<...>>>");
  const Configuration given = configurations.back();
  configurations.pop_back();
  // As with nvcc, a failure is left for cudaGetLastError.
  cudaLaunchKernel(stub, given.grid, given.block, const_cast<void**>(arguments), given.shared_bytes,
                   given.stream);
}

}  // namespace fusejit::kernels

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

#define FUSEJIT_WRAP_VARIABLE(name, parameters, passed, offset, length, ...)             \
  extern "C" cudaError_t __real_##name parameters;                                       \
  extern "C" cudaError_t __wrap_##name parameters {                                      \
    using namespace fusejit::kernels;                                                    \
    if (enrolled_at().count(variable) == 0) return __real_##name passed;                 \
    return within(variable, offset, length, [&](void* address) { return __VA_ARGS__; }); \
  }
FUSEJIT_WRAP_VARIABLE(cudaMemcpyToSymbol,
                      (const void* variable, const void* from, size_t n, size_t at,
                       cudaMemcpyKind kind),
                      (variable, from, n, at, kind), at, n, cudaMemcpy(address, from, n, kind))
FUSEJIT_WRAP_VARIABLE(cudaMemcpyToSymbolAsync,
                      (const void* variable, const void* from, size_t n, size_t at,
                       cudaMemcpyKind kind, cudaStream_t stream),
                      (variable, from, n, at, kind, stream), at, n,
                      cudaMemcpyAsync(address, from, n, kind, stream))
FUSEJIT_WRAP_VARIABLE(cudaMemcpyFromSymbol,
                      (void* to, const void* variable, size_t n, size_t at, cudaMemcpyKind kind),
                      (to, variable, n, at, kind), at, n, cudaMemcpy(to, address, n, kind))
FUSEJIT_WRAP_VARIABLE(cudaMemcpyFromSymbolAsync,
                      (void* to, const void* variable, size_t n, size_t at, cudaMemcpyKind kind,
                       cudaStream_t stream),
                      (to, variable, n, at, kind, stream), at, n,
                      cudaMemcpyAsync(to, address, n, kind, stream))
FUSEJIT_WRAP_VARIABLE(cudaGetSymbolAddress, (void** result, const void* variable),
                      (result, variable), 0, 0, *result = address, cudaSuccess)
FUSEJIT_WRAP_VARIABLE(cudaGetSymbolSize, (size_t* result, const void* variable), (result, variable),
                      0, 0, static_cast<void>(address), *result = enrolled_at().at(variable).bytes,
                      cudaSuccess)
// NOLINTEND(bugprone-macro-parentheses)

// This one takes no handle. What it sets is a hint, as is the share of shared memory.
extern "C" cudaError_t __real_cudaFuncSetCacheConfig(const void* kernel, cudaFuncCache preference);
extern "C" cudaError_t __wrap_cudaFuncSetCacheConfig(const void* kernel, cudaFuncCache preference) {
  if (fusejit::kernels::enrolled_at().count(kernel) == 0)
    return __real_cudaFuncSetCacheConfig(kernel, preference);
  const int percent = preference == cudaFuncCachePreferShared  ? 100
                      : preference == cudaFuncCachePreferEqual ? 50
                      : preference == cudaFuncCachePreferL1    ? 0
                                                               : cudaSharedmemCarveoutDefault;
  return __wrap_cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                     percent);
}

// Nor does this, which has had no effect since Maxwell.
extern "C" cudaError_t __wrap_cudaFuncSetSharedMemConfig(const void* /*kernel*/, int /*size*/) {
  return cudaSuccess;
}
