#include "runtime/peer_memory.hpp"

#include <bit>
#include <cstring>
#include <random>

#include <fcntl.h>
#include <unistd.h>

#include "support/file.hpp"

namespace fusejit {
namespace {

/// Few programs need these, so Driver does not look them up.
struct MemoryApi {
  const SharedLibrary& library;
  FUSEJIT_IMPORT(allocate, cuMemAlloc_v2);
  FUSEJIT_IMPORT(allocate_on_host, cuMemHostAlloc);
  FUSEJIT_IMPORT(fill, cuMemsetD8_v2);
  FUSEJIT_IMPORT(wait_for_stream, cuStreamSynchronize);
  FUSEJIT_IMPORT(device_uuid, cuDeviceGetUuid_v2);
  FUSEJIT_IMPORT(export_memory, cuIpcGetMemHandle);
  FUSEJIT_IMPORT(open_memory, cuIpcOpenMemHandle_v2);
  FUSEJIT_IMPORT(enable_peer_access, cuCtxEnablePeerAccess);
};

/// Containers on one machine agree on it.
std::string boot_id() {
  const File file("/proc/sys/kernel/random/boot_id", O_RDONLY);
  return file.read(0, 36);
}

/// Process ids repeat across containers, and forks share the random part.
std::string process_id() {
  static const unsigned salt = std::random_device()();
  return formatted("{}:{}", getpid(), salt);
}

}  // namespace

void* allocate_on_device(const DeviceScope& scope, std::size_t bytes) {
  const Driver& driver = scope.driver();
  const MemoryApi api{driver.library};
  CUdeviceptr address = 0;
  driver.check(api.allocate(&address, bytes), "allocate the communicator's memory");
  driver.check(api.fill(address, 0, bytes), "clear the communicator's memory");
  driver.check(api.wait_for_stream(nullptr), "clear the communicator's memory");
  return std::bit_cast<void*>(address);
}

void* allocate_on_host(const DeviceScope& scope, std::size_t bytes) {
  const Driver& driver = scope.driver();
  void* data = nullptr;
  driver.check(MemoryApi{driver.library}.allocate_on_host(
                   &data, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
               "allocate the communicator's memory on the host");
  return std::memset(data, 0, bytes);
}

PeerBlock PeerBlock::of(const DeviceScope& scope, void* data) {
  const Driver& driver = scope.driver();
  const MemoryApi api{driver.library};
  CUuuid gpu{};
  CUcontext context = nullptr;
  driver.check(api.device_uuid(&gpu, scope.device().handle), "identify the GPU");
  driver.check(driver.current_context(&context), "read the current context");
  PeerBlock block{boot_id(), process_id(), std::string(gpu.bytes, sizeof gpu.bytes),
                  std::bit_cast<std::uint64_t>(context), std::bit_cast<std::uint64_t>(data)};
  if (CUipcMemHandle handle{}; api.export_memory(&handle, block.address) == CUDA_SUCCESS)
    block.ipc_handle.assign(handle.reserved, sizeof handle.reserved);
  return block;
}

void* PeerBlock::map(const DeviceScope& scope, const PeerBlock& mine) const {
  const Driver& driver = scope.driver();
  const MemoryApi api{driver.library};
  if (machine != mine.machine) fail(ErrorKind::communication, "it is on another machine");
  if (process == mine.process) {
    const CUresult result = context == mine.context
                                ? CUDA_SUCCESS
                                : api.enable_peer_access(std::bit_cast<CUcontext>(context), 0);
    if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) driver.check(result, "reach its GPU");
    return std::bit_cast<void*>(address);
  }
  if (ipc_handle.empty()) fail(ErrorKind::communication, "its driver does not share memory");
  CUipcMemHandle handle{};
  ipc_handle.copy(handle.reserved, sizeof handle.reserved);
  CUdeviceptr mapped = 0;
  driver.check(api.open_memory(&mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
               "open its memory");
  return std::bit_cast<void*>(mapped);
}

}  // namespace fusejit
