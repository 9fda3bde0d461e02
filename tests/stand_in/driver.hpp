/// A stand-in for libcuda.so.1. It runs nothing, but keeps the driver's rules about contexts,
/// streams, architectures and launch limits, and records what it is asked to launch.
///
/// Its devices are 0 and 1 (sm_90, and peers), 2 (sm_86) and 3 (sm_75). STAND_IN_CUDA_VERSION sets
/// its version, STAND_IN_ARCH device 0's architecture, and STAND_IN_NO_DEVICES hides its devices.
/// Each has 100 multiprocessors, which hold two blocks each.
#pragma once

#include <array>
#include <cstring>
#include <string>
#include <vector>

#include <cuda.h>

namespace stand_in {

struct Launch {
  std::string symbol;
  int arch = 0;  ///< Of the cubin.
  CUcontext context = nullptr;
  int device = -1;
  CUstream stream = nullptr;
  std::array<unsigned, 3> grid = {}, block = {}, cluster = {};
  unsigned shared_bytes = 0;
  bool dependent = false, cooperative = false;
  std::vector<std::string> arguments = {};

  template <class T>
  T argument(std::size_t index) const {
    T value{};
    std::memcpy(&value, arguments.at(index).data(),
                std::min(sizeof value, arguments[index].size()));
    return value;
  }
};

/// The calling thread's last launch.
const Launch& last_launch();

/// Totals for the process.
int launches();
int libraries_loaded();
int functions_preloaded();

/// While off, launches record nothing, and so allocate nothing.
void set_recording(bool on);

/// Blocks of device and host memory that have not been freed.
int allocations();

/// With fewer multiprocessors, it is like a green context.
CUcontext new_context(int device, unsigned multiprocessors = 100);
CUstream new_stream(CUcontext context);

/// Launches on the stream then belong to a graph, which lives until it is ended.
void begin_graph(CUstream stream);
void end_graph(CUstream stream);

}  // namespace stand_in
