/// Device memory and references for the GPU tests. Nothing here uses fusejit's own conversions.
#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <vector>

#include <cuda_runtime_api.h>

#include "tests/helpers.hpp"

#define CUDA(call) REQUIRE_EQ(std::string(cudaGetErrorName(call)), "cudaSuccess")

namespace fusejit::test {

/// Shared by the GPU tests. It keeps nothing on disk.
const Engine& engine();

/// Runs `op`, as `warm --op` takes it, from the PTX of its plan for sm_80. It has nothing else.
Engine engine_as_sm_80(const std::string& op);

int device_arch();

/// The nearest value of the type, ties to even, and the spacing of the type's values around it.
/// fp8 saturates.
double round_to(DType dtype, double value);
double ulp(DType dtype, double value);

std::vector<double> random_values(std::size_t count, unsigned seed, double scale = 1);

/// All 65536 of a 16-bit type.
std::vector<double> every_value(DType dtype);

inline constexpr std::array storage_types{DType::bf16, DType::fp16, DType::fp32};

struct Layout {
  Dims strides = {};
  int shift = 0;
};

/// Up to three small dimensions, and a width of up to 16384.
Dims random_shape(std::mt19937& random);

/// Sometimes permuted, padded, reversed or shifted, and never overlapping.
Layout random_layout(const Dims& shape, std::mt19937& random);

class DeviceMemory {
 public:
  /// Filled with 0xff, which is a NaN in every floating-point type.
  explicit DeviceMemory(std::size_t bytes);
  ~DeviceMemory() { cudaFree(data_); }
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;

  template <class T = char>
  T* as() const {
    return static_cast<T*>(data_);
  }

  void clear() const {
    CUDA(cudaMemset(data_, 0, bytes_));
    CUDA(cudaDeviceSynchronize());
  }

  /// Waits for the device first.
  template <class T>
  std::vector<T> read() const {
    std::vector<T> values(bytes_ / sizeof(T));
    CUDA(cudaDeviceSynchronize());
    CUDA(cudaMemcpy(values.data(), data_, bytes_, cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  void* data_ = nullptr;
  std::size_t bytes_;
};

/// Writes values of a type to device memory, and reads them back.
void upload(void* target, DType dtype, const std::vector<double>& values);
std::vector<double> download(const void* source, DType dtype, std::size_t count);

/// A strided tensor in poisoned memory, with guard bytes around it.
class Array {
 public:
  /// `shift` moves the first element off its 256-byte alignment, in elements.
  Array(DType dtype, const Dims& shape, const Dims& strides = {}, int shift = 0);
  Array(DType dtype, const Dims& shape, const Layout& layout)
      : Array(dtype, shape, layout.strides, layout.shift) {}

  const Tensor& tensor() const { return tensor_; }
  std::optional<Tensor> tensor_if(bool wanted) const {
    return wanted ? std::optional(tensor_) : std::nullopt;
  }
  std::size_t size() const { return offsets_.size(); }

  /// In row-major order.
  Array& fill(const std::vector<double>& values);
  std::vector<double> values() const;

  /// Whether every byte outside the elements still holds the poison.
  bool guards_intact() const;

 private:
  std::vector<std::int64_t> offsets_;  ///< Of each element in the memory, in bytes.
  std::unique_ptr<DeviceMemory> memory_;
  Tensor tensor_;
};

/// The largest error of `out` against an fp64 rms_norm, as a fraction of what is allowed: half a
/// unit in the last place for rounding the output, plus the error of fp32 arithmetic.
double rms_norm_error(const std::vector<double>& out, const std::vector<double>& x,
                      const std::vector<double>& weight, std::size_t width, DType dtype,
                      const RmsNormOptions& options);

/// The largest error, as a fraction of half a unit in the last place plus 16 fp32 roundings of the
/// terms, which may cancel.
double worst_error(DType dtype, const std::vector<double>& got, const std::vector<double>& exact,
                   const std::vector<double>& terms);

struct SideStream {
  SideStream() { CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)); }
  ~SideStream() { cudaStreamDestroy(stream); }
  cudaStream_t stream = nullptr;
};

/// Releases its dependents at once, and only later writes x and the weight for this round.
inline constexpr const char* late_producer = R"(
__global__ void produce(unsigned short* x, unsigned short* weight, int round, int delay) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (const long long start = clock64(); clock64() - start < delay;) {}
  for (int i = threadIdx.x; i < N; i += blockDim.x) {
    x[i] = 0x3f00 + (i * 7 + round * 13) % 251;
    weight[i] = 0x3f00 + (i * 3 + round * 5) % 241;
  }
}
)";

}  // namespace fusejit::test
