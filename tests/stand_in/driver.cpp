#include "driver.hpp"

#include <atomic>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string_view>

#include <elf.h>
#include <unistd.h>

struct CUctx_st {
  int device;
  unsigned multiprocessors = 100;
};
struct CUuserObject_st {
  void* held;
  CUhostFn destroy;
};
struct CUgraph_st {
  std::vector<CUuserObject> objects;
};
struct CUstream_st {
  CUcontext context;
  CUgraph graph = nullptr;
};
struct CUevent_st {
  CUstream stream;
};
struct CUlib_st {
  const char* image;
};
struct CUfunc_st {
  CUkernel kernel;
  CUcontext context;
};
struct CUkern_st {
  std::string symbol, cubin;  ///< The second is kept only for running it on the host.
  int arch, static_shared;
  std::vector<std::size_t> parameter_sizes;
  std::array<std::atomic<int>, 4> shared_limit, large_clusters;
};

namespace {

int setting(const char* name, int otherwise) noexcept {
  const char* text = std::getenv(name);
  return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : otherwise;
}

const std::array archs{setting("STAND_IN_ARCH", 90), 90, 86, 75};
std::array<CUctx_st, 4> primaries{{{0}, {1}, {2}, {3}}};
std::atomic<pid_t> initialised_in = 0;
std::atomic<int> launch_count = 0, library_count = 0, preload_count = 0, allocation_count = 0;
std::atomic<bool> recording = true;
thread_local std::vector<CUcontext> context_stack;
thread_local stand_in::Launch latest;
thread_local std::string waits;  ///< Since the last launch.
bool (*on_launch)(const void* kernel) = nullptr;

/// A new object that lives as long as the process.
template <class T>
T* make() {
  static std::mutex mutex;
  static auto& objects = *new std::deque<T>;
  const std::scoped_lock lock(mutex);
  return &objects.emplace_back();
}

CUcontext current() { return context_stack.empty() ? nullptr : context_stack.back(); }

bool is_default(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

CUcontext context_of(CUstream stream) { return is_default(stream) ? current() : stream->context; }
CUgraph graph_of(CUstream stream) { return is_default(stream) ? nullptr : stream->graph; }

CUstreamCaptureStatus capture_status(CUstream stream) {
  return graph_of(stream) != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                     : CU_STREAM_CAPTURE_STATUS_NONE;
}

std::string number_of(CUstream stream) {
  return std::to_string(reinterpret_cast<std::uintptr_t>(stream));
}

template <class T>
T read_at(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

std::string_view section(const char* image, const std::string& name) {
  const auto header = read_at<Elf64_Ehdr>(image);
  const auto at = [&](std::size_t i) {
    return read_at<Elf64_Shdr>(image + header.e_shoff + i * sizeof(Elf64_Shdr));
  };
  for (std::size_t i = 0; i < header.e_shnum; ++i) {
    if (name == image + at(header.e_shstrndx).sh_offset + at(i).sh_name)
      return {image + at(i).sh_offset, at(i).sh_size};
  }
  return {};
}

/// A kernel's .nv.info section is a list of records; those of type 0x17 describe its parameters.
std::vector<std::size_t> read_parameter_sizes(std::string_view info) {
  std::vector<std::size_t> sizes;
  for (std::size_t at = 0; at < info.size();) {
    const char* record = info.data() + at;
    if (record[1] == 0x17) {
      const std::size_t ordinal = read_at<std::uint16_t>(record + 8);
      sizes.resize(std::max(sizes.size(), ordinal + 1));
      sizes[ordinal] = read_at<std::uint32_t>(record + 12) >> 18;
    }
    at += 4U + (record[0] == 4 ? read_at<std::uint16_t>(record + 2) : 0U);
  }
  return sizes;
}

template <class T, class Value>
CUresult answer(T* out, Value value) {
  *out = value;
  return CUDA_SUCCESS;
}

}  // namespace

const stand_in::Launch& stand_in::last_launch() { return latest; }
int stand_in::launches() { return launch_count; }
int stand_in::libraries_loaded() { return library_count; }
int stand_in::functions_preloaded() { return preload_count; }
void stand_in::set_recording(bool on) { recording = on; }
int stand_in::allocations() { return allocation_count; }
void stand_in::begin_graph(CUstream stream) { stream->graph = make<CUgraph_st>(); }

void stand_in::end_graph(CUstream stream) {
  for (CUuserObject object : stream->graph->objects) object->destroy(object->held);
  stream->graph = nullptr;
}

CUcontext stand_in::new_context(int device, unsigned multiprocessors) {
  return &(*make<CUctx_st>() = {device, multiprocessors});
}
CUstream stand_in::new_stream(CUcontext context) { return &(*make<CUstream_st>() = {context}); }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
CUresult cuInit(unsigned) {
  if (std::getenv("STAND_IN_NO_DEVICES") != nullptr) return CUDA_ERROR_NO_DEVICE;
  pid_t first = 0;
  initialised_in.compare_exchange_strong(first, getpid());
  return initialised_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int* version) {
  return answer(version, setting("STAND_IN_CUDA_VERSION", 13000));
}

CUresult cuGetErrorName(CUresult, const char** text) { return answer(text, "CUDA_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** text) {
  return answer(text, "the stand-in refused");
}
CUresult cuDeviceGetCount(int* count) { return answer(count, static_cast<int>(archs.size())); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal); }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::string_view("Stand-in GPU").copy(name, static_cast<std::size_t>(size));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const int arch = archs.at(static_cast<std::size_t>(device));
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(value, arch / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return answer(value, arch % 10);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return answer(value, (arch == 90 ? 227 : arch == 86 ? 99 : 64) << 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return answer(value, 100);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return answer(context, &primaries.at(static_cast<std::size_t>(device)));
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, current()); }

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return answer(id, reinterpret_cast<std::uintptr_t>(context));
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return current() != nullptr ? answer(device, current()->device) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetDevResource(CUcontext context, CUdevResource* resource, CUdevResourceType) {
  return answer(&resource->sm.smCount, context->multiprocessors);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (current() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *context = current();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return context_of(stream) != nullptr ? answer(context, context_of(stream))
                                       : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return answer(stream, stand_in::new_stream(current()));
}
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
  if (graph_of(stream) != nullptr) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  waits += "the host waits for " + number_of(stream);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) { return answer(event, make<CUevent_st>()); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return answer(&event->stream, stream); }
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  waits += number_of(stream) + " waits for " + number_of(event->stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return answer(status, capture_status(stream));
}

extern "C" CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus* status,
                                              cuuint64_t*, CUgraph* graph, const CUgraphNode**,
                                              const CUgraphEdgeData**, std::size_t*) {
  *graph = graph_of(stream);
  return answer(status, capture_status(stream));
}

CUresult cuUserObjectCreate(CUuserObject* object, void* held, CUhostFn destroy, unsigned,
                            unsigned) {
  return answer(object, &(*make<CUuserObject_st>() = {held, destroy}));
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
  graph->objects.push_back(object);
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** data, std::size_t bytes, unsigned) {
  std::string* memory = make<std::string>();
  memory->resize(bytes);
  ++allocation_count;
  return answer(data, memory->data());
}

// Device memory is only a range of addresses.
CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  static std::atomic<CUdeviceptr> next = 1ULL << 46;
  ++allocation_count;
  return answer(address, next.fetch_add(bytes));
}

CUresult cuMemFree(CUdeviceptr) {
  --allocation_count;
  return current() != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuMemFreeHost(void*) { return cuMemFree(0); }
CUresult cuMemsetD8Async(CUdeviceptr, unsigned char, std::size_t, CUstream) { return CUDA_SUCCESS; }
CUresult cuMemcpyDtoHAsync(void*, CUdeviceptr, std::size_t, CUstream) { return CUDA_SUCCESS; }
CUresult cuIpcCloseMemHandle(CUdeviceptr) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuIpcGetMemHandle(CUipcMemHandle*, CUdeviceptr) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuIpcOpenMemHandle(CUdeviceptr*, CUipcMemHandle, unsigned) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return answer(uuid, CUuuid{{static_cast<char>(device)}});
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned) {
  return peer->device < 2 && current()->device < 2 ? CUDA_SUCCESS
                                                   : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  // Like the real one, it is given no length and trusts the image.
  if (std::memcmp(code, ELFMAG, SELFMAG) != 0) std::abort();
  ++library_count;
  *library = make<CUlib_st>();
  return answer(&(*library)->image, static_cast<const char*>(code));
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  const std::string_view info = section(library->image, std::string(".nv.info.") + name);
  if (info.empty()) return CUDA_ERROR_NOT_FOUND;
  const auto header = read_at<Elf64_Ehdr>(library->image);
  *kernel = make<CUkern_st>();
  (*kernel)->symbol = name;
  if (on_launch) (*kernel)->cubin.assign(library->image, header.e_shoff);
  (*kernel)->arch =
      static_cast<int>(header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff);
  (*kernel)->parameter_sizes = read_parameter_sizes(info);
  // From sm_90 on, the section also holds the KiB that the system reserves.
  const std::size_t shared = section(library->image, std::string(".nv.shared.") + name).size();
  (*kernel)->static_shared =
      std::max(static_cast<int>(shared) - ((*kernel)->arch >= 90 ? 1024 : 0), 0);
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  return current() != nullptr ? answer(function, &(*make<CUfunc_st>() = {kernel, current()}))
                              : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuFuncLoad(CUfunction) {
  ++preload_count;
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  auto& setting = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                      ? kernel->shared_limit
                      : kernel->large_clusters;
  return answer(&setting.at(static_cast<std::size_t>(device)), value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  const CUkern_st& kernel = *function->kernel;
  CUcontext context = context_of(config->hStream);
  if (context != current() || context != function->context) return CUDA_ERROR_INVALID_CONTEXT;
  const auto device = static_cast<std::size_t>(context->device);
  if (kernel.arch / 10 != archs[device] / 10 || kernel.arch > archs[device])
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
  if (config->blockDimX * config->blockDimY * config->blockDimZ > 1024 ||
      static_cast<int>(config->sharedMemBytes) >
          std::max((48 << 10) - kernel.static_shared, kernel.shared_limit[device].load())) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  ++launch_count;
  if (!recording) return CUDA_SUCCESS;

  waits.clear();
  latest = {.symbol = kernel.symbol,
            .arch = kernel.arch,
            .context = context,
            .device = context->device,
            .stream = config->hStream,
            .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
            .block = {config->blockDimX, config->blockDimY, config->blockDimZ},
            .shared_bytes = config->sharedMemBytes};
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const auto& value = config->attrs[i].value;
    if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      latest.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
    } else if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) {
      latest.cooperative = value.cooperative != 0;
    } else {
      latest.dependent = value.programmaticStreamSerializationAllowed != 0;
    }
  }
  if (latest.cluster[0] * latest.cluster[1] * latest.cluster[2] > 8 &&
      kernel.large_clusters[device] == 0) {
    return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  }
  if (latest.cooperative &&
      config->gridDimX * config->gridDimY * config->gridDimZ > 2 * context->multiprocessors)
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  for (const std::size_t size : kernel.parameter_sizes) {
    latest.arguments.emplace_back(static_cast<const char*>(*arguments++), size);
  }
  if (on_launch != nullptr && !on_launch(&kernel)) return CUDA_ERROR_LAUNCH_FAILED;
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)

// For Python, through ctypes.
extern "C" {

const char* stand_in_argument(int index) {
  return latest.arguments.at(static_cast<std::size_t>(index)).data();
}

void stand_in_on_launch(bool (*run)(const void* kernel)) { on_launch = run; }
const char* stand_in_symbol() { return latest.symbol.c_str(); }
std::size_t stand_in_cubin(CUkernel kernel, const char** start) {
  *start = kernel->cubin.data();
  return kernel->cubin.size();
}
const char* stand_in_waits() { return waits.c_str(); }
bool stand_in_was_cooperative() { return latest.cooperative; }
void stand_in_begin_graph(CUstream stream) { stand_in::begin_graph(stream); }
void stand_in_end_graph(CUstream stream) { stand_in::end_graph(stream); }
int stand_in_libraries() { return library_count; }

const char* stand_in_summary() {
  const auto listed = [](const std::array<unsigned, 3>& extent) {
    return std::to_string(extent[0]) + ',' + std::to_string(extent[1]) + ',' +
           std::to_string(extent[2]);
  };
  thread_local std::string text;
  text = "device " + std::to_string(latest.device) + " stream " + number_of(latest.stream) +
         " grid " + listed(latest.grid) + " block " + listed(latest.block) + " cluster " +
         listed(latest.cluster) + " shared " + std::to_string(latest.shared_bytes);
  return text.c_str();
}

CUstream stand_in_new_stream(int device) {
  return stand_in::new_stream(stand_in::new_context(device));
}

}  // extern "C"
