#include "runtime/peer_memory.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <mutex>
#include <random>

#include <fcntl.h>
#include <unistd.h>

#include "runtime/capture.hpp"
#include "support/file.hpp"
#include "support/log.hpp"
#include "support/process.hpp"

namespace fusejit {
namespace {

using OpenFlags = std::array<unsigned char, 8>;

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

/// All that has not been freed. What has no share but this one is unused.
struct Allocations {
  static Allocations& get() {
    static auto& all = *new Allocations;
    return all;
  }

  std::mutex mutex;
  std::vector<PeerMemory::Share> shares;
};

}  // namespace

/// Few programs need these, so Driver does not look them up.
struct PeerMemory::Api {
  void fill(CUdeviceptr address, unsigned char byte, std::size_t count, CUstream stream) const {
    driver.check(start_fill(address, byte, count, stream), "write the communicator's memory");
    driver.check(wait_for_stream(stream), "write the communicator's memory");
  }

  void allocate_zeroed(CUdeviceptr& address, std::size_t bytes, CUstream stream) const {
    driver.check(allocate(&address, bytes), "allocate the communicator's memory");
    fill(address, 0, bytes, stream);
  }

  const Driver& driver;
  const SharedLibrary& library = driver.library;
  FUSEJIT_IMPORT(allocate, cuMemAlloc_v2);
  FUSEJIT_IMPORT(free, cuMemFree_v2);
  FUSEJIT_IMPORT(allocate_on_host, cuMemHostAlloc);
  FUSEJIT_IMPORT(free_on_host, cuMemFreeHost);
  FUSEJIT_IMPORT(start_fill, cuMemsetD8Async);
  FUSEJIT_IMPORT(start_copy_to_host, cuMemcpyDtoHAsync_v2);
  FUSEJIT_IMPORT(create_stream, cuStreamCreate);
  FUSEJIT_IMPORT(destroy_stream, cuStreamDestroy_v2);
  FUSEJIT_IMPORT(wait_for_stream, cuStreamSynchronize);
  FUSEJIT_IMPORT(device_uuid, cuDeviceGetUuid_v2);
  FUSEJIT_IMPORT(export_memory, cuIpcGetMemHandle);
  FUSEJIT_IMPORT(open_memory, cuIpcOpenMemHandle_v2);
  FUSEJIT_IMPORT(close_memory, cuIpcCloseMemHandle);
  FUSEJIT_IMPORT(enable_peer_access, cuCtxEnablePeerAccess);
};

PeerMemory::Share PeerMemory::allocate(const DeviceScope& scope, std::size_t device_bytes,
                                       std::size_t host_bytes) {
  const Driver& driver = scope.driver();
  const Api api{driver};
  Share memory = std::make_shared<PeerMemory>();
  driver.check(driver.current_context(&memory->context_), "read the current context");
  memory->context_id_ = scope.context_id();
  driver.check(api.create_stream(&memory->stream_, CU_STREAM_NON_BLOCKING), "create a stream");
  {
    const ForkBarrier barrier;
    const std::scoped_lock lock(Allocations::get().mutex);
    Allocations::get().shares.push_back(memory);
  }
  api.allocate_zeroed(memory->on_device_, device_bytes, memory->stream_);
  driver.check(api.allocate_on_host(&memory->on_host_, host_bytes,
                                    CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
               "allocate the communicator's memory on the host");
  std::memset(memory->on_host_, 0, host_bytes);
  return memory;
}

void* PeerMemory::on_device() const { return std::bit_cast<void*>(on_device_); }

PeerBlock PeerMemory::offer(const DeviceScope& scope, std::size_t bytes) {
  const Driver& driver = scope.driver();
  const Api api{driver};
  CUuuid gpu{};
  driver.check(api.device_uuid(&gpu, scope.device().handle), "identify the GPU");
  PeerBlock block{boot_id(), process_id(), std::string(gpu.bytes, sizeof gpu.bytes),
                  std::bit_cast<std::uint64_t>(context_)};
  CUdeviceptr address = 0;
  api.allocate_zeroed(address, bytes + sizeof(OpenFlags), stream_);
  block.address = address;
  if (CUipcMemHandle handle{}; api.export_memory(&handle, address) == CUDA_SUCCESS)
    block.ipc_handle.assign(handle.reserved, sizeof handle.reserved);

  const ForkBarrier barrier;
  const std::scoped_lock lock(Allocations::get().mutex);  // Other ranks search by it.
  offered_bytes_ = bytes;
  return offered_ = block;
}

void* PeerMemory::map(const DeviceScope& scope, const PeerBlock& block, int rank,
                      std::vector<Share>& shares) {
  const Driver& driver = scope.driver();
  const Api api{driver};
  if (block.machine != offered_.machine) fail(ErrorKind::communication, "it is on another machine");
  if (block.process == offered_.process) {
    const CUresult result =
        block.context == offered_.context
            ? CUDA_SUCCESS
            : api.enable_peer_access(std::bit_cast<CUcontext>(block.context), 0);
    if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) driver.check(result, "reach its GPU");
    const ForkBarrier barrier;
    const std::scoped_lock lock(Allocations::get().mutex);
    std::ranges::copy_if(
        Allocations::get().shares, std::back_inserter(shares),
        [&](const Share& each) { return each->offered_.address == block.address; });
    return std::bit_cast<void*>(block.address);
  }
  if (block.ipc_handle.empty()) fail(ErrorKind::communication, "its driver does not share memory");
  CUipcMemHandle handle{};
  block.ipc_handle.copy(handle.reserved, sizeof handle.reserved);
  CUdeviceptr mapped = 0;
  driver.check(api.open_memory(&mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
               "open its memory");
  opened_.push_back(mapped);
  rank_ = static_cast<std::size_t>(rank);
  api.fill(mapped + offered_bytes_ + rank_, 1, 1, stream_);
  return std::bit_cast<void*>(mapped);
}

void PeerMemory::close_others(const Api& api) {
  for (const CUdeviceptr mapped : std::exchange(opened_, {})) {
    api.fill(mapped + offered_bytes_ + rank_, 0, 1, stream_);
    api.close_memory(mapped);
  }
}

bool PeerMemory::is_open_elsewhere(const Api& api) const {
  if (offered_.ipc_handle.empty()) return false;
  OpenFlags flags{};
  constexpr const char* action = "read the communicator's memory";
  api.driver.check(api.start_copy_to_host(flags.data(), offered_.address + offered_bytes_,
                                          flags.size(), stream_),
                   action);
  api.driver.check(api.wait_for_stream(stream_), action);
  return flags != OpenFlags{};
}

/// False if the offered block has to stay.
bool PeerMemory::free(const Driver& driver) {
  // A context that was destroyed or reset took its memory along, and the addresses may be reused.
  if (unsigned long long id = 0;
      driver.context_id(context_, &id) != CUDA_SUCCESS || id != context_id_)
    return true;
  const Api api{driver};
  const DeviceScope scope(stream_, current_device);
  const RelaxedCapture relaxed(driver);  // A garbage collector may come at any time.
  // This one is first, since it waits for the kernels that are still running.
  if (on_device_ != 0) driver.check(api.free(std::exchange(on_device_, 0)), "free memory");
  if (on_host_ != nullptr) api.free_on_host(std::exchange(on_host_, nullptr));
  close_others(api);
  if (is_open_elsewhere(api)) return false;
  if (offered_.address != 0) api.free(offered_.address);
  api.destroy_stream(stream_);
  return true;
}

void PeerMemory::free_unused() noexcept try {
  const ForkBarrier barrier;
  Allocations& all = Allocations::get();
  std::unique_lock lock(all.mutex);
  std::vector<Share> unused;
  for (Share& share : all.shares) {
    if (share.use_count() == 1) unused.push_back(std::move(share));
  }
  std::erase(all.shares, nullptr);
  lock.unlock();

  std::erase_if(unused, [](const Share& memory) {
    try {
      return memory->free(Driver::get());
    } catch (const Error& error) {
      log::debug("{}", error.what());  // As in a forked child, or after a fault on the GPU.
      return true;
    }
  });
  lock.lock();
  std::ranges::move(unused, std::back_inserter(all.shares));
} catch (const std::exception& error) {
  log::debug("{}", error.what());
}

void lend_to_graph(const DeviceScope& scope, Stream stream,
                   const std::vector<PeerMemory::Share>& shares) {
  if (CUgraph graph = capturing_graph(scope, stream)) [[unlikely]]
    tie_to_graph(scope, graph, std::make_shared<std::vector<PeerMemory::Share>>(shares));
}

}  // namespace fusejit
