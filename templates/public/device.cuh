/// @file
/// Helpers for your own kernels, which include this file as `<fusejit/device.cuh>`.
///
/// It needs C++17 and sm_80 or later, and includes no header of the CUDA toolkit. All that is
/// public is in fusejit::device. Include it before you define a macro named `T` or `N`.
#pragma once

#include "templates/core/rows.cuh"

/// @cond
struct __half;
struct __nv_bfloat16;

namespace fusejit::detail {

template <class T>
struct StorageOf {
  static_assert(sizeof(T) == 0, "the element type must be float, or a type for fp16 or bf16");
};
template <>
struct StorageOf<float> {
  using Type = fp32;
};
template <>
struct StorageOf<fp16> {
  using Type = fp16;
};
template <>
struct StorageOf<bf16> {
  using Type = bf16;
};
template <>
struct StorageOf<__half> : StorageOf<fp16> {};
template <>
struct StorageOf<__nv_bfloat16> : StorageOf<bf16> {};

template <class T>
using Storage = typename StorageOf<T>::Type;

// The Spec of rows.cuh, for a row that is one slice.
template <int Bytes, int N, int Threads>
struct RowSpec {
  FUSEJIT_CONSTANT int columns = N;
  FUSEJIT_CONSTANT int pack = (N | max_access_bytes / Bytes) & -(N | max_access_bytes / Bytes);
  FUSEJIT_CONSTANT int slice_packs = (N / pack + Threads - 1) / Threads;
  FUSEJIT_CONSTANT int row_threads = Threads;
  FUSEJIT_CONSTANT bool aligned = true;
};

FUSEJIT_DEVICE float minus_infinity() { return __uint_as_float(0xff800000U); }

FUSEJIT_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

template <int Threads>
FUSEJIT_DEVICE void check_block() {
  static_assert(Threads > 0 && Threads <= 1024 && Threads % warp_size == 0,
                "a row takes a multiple of 32 threads, up to 1024");
  if (blockDim.x != Threads || blockDim.z != 1 || (Threads > warp_size && blockDim.y != 1)) {
    __assertfail("the block must have the row's number of threads", "fusejit/device.cuh", 0, "", 1);
    __trap();  // Lets the compiler drop the later checks.
  }
}

}  // namespace fusejit::detail
/// @endcond

/// What `<fusejit/device.cuh>` offers.
///
/// An *element type* is `float`, the toolkit's `__half` or `__nv_bfloat16`, or #fp16 or #bf16.
/// Arithmetic is in fp32, and rounding is to the nearest value, with ties to even.
namespace fusejit::device {

/// An fp16 number in memory, for kernels that do without `<cuda_fp16.h>`. It has no arithmetic.
using fp16 = fusejit::fp16;

/// A bf16 number in memory, for kernels that do without `<cuda_bf16.h>`. It has no arithmetic.
using bf16 = fusejit::bf16;

/// Widens a value of an element type, exactly.
template <class T>
FUSEJIT_DEVICE float to_float(T value) {
  using Stored = detail::Storage<T>;
  return Stored::unpack(reinterpret_cast<const Stored&>(value).bits, 0);
}

/// Rounds a value to the element type `T`.
template <class T>
FUSEJIT_DEVICE T from_float(float value) {
  using Stored = detail::Storage<T>;
  const float pair[2] = {value, 0.0f};
  T result;
  reinterpret_cast<Stored&>(result).bits = Stored::pack(pair);
  return result;
}

/// Consecutive elements in one thread's registers, which move in accesses of up to 16 bytes.
///
/// @tparam T An element type.
/// @tparam N How many, a power of two. By default they fill 16 bytes.
template <class T, int N = 16 / sizeof(T)>
class Pack {
  static_assert(N > 0 && (N & (N - 1)) == 0, "a pack's size must be a power of two");
  using Stored = detail::Storage<T>;

 public:
  /// The number of elements.
  FUSEJIT_CONSTANT int size = N;

  /// Rounds `value_at(0)` to `value_at(N - 1)`, which are floats, to `T`.
  template <class ValueAt>
  static FUSEJIT_DEVICE Pack from(ValueAt value_at) {
    Pack pack;
    pack.elements_ = fusejit::Pack<Stored, N>::from(value_at);
    return pack;
  }

  /// Reads the first `count` elements, or all if that is `N` or more. The rest are zeros.
  ///
  /// Any address will do. The wide accesses need a whole pack, at a multiple of its size in bytes
  /// or of 16; otherwise the elements are read one by one.
  static FUSEJIT_DEVICE Pack load(const T* source, long long count = N) {
    const auto* stored = reinterpret_cast<const Stored*>(source);
    Pack pack;
    if (count >= N && pack.elements_.is_aligned(stored)) {
      pack.elements_.load(stored);
    } else {
      pack.elements_.load(stored, 1, 0, clamped(count));
    }
    return pack;
  }

  /// Writes the first `count` elements, as load() reads them.
  FUSEJIT_DEVICE void store(T* target, long long count = N) const {
    auto* stored = reinterpret_cast<Stored*>(target);
    if (count >= N && elements_.is_aligned(stored)) {
      elements_.store(stored);
    } else {
      elements_.store(stored, 1, 0, clamped(count));
    }
  }

  /// Element `i`, as a float.
  FUSEJIT_DEVICE float operator[](int i) const { return elements_[i]; }

 private:
  static FUSEJIT_DEVICE int clamped(long long count) {
    return static_cast<int>(count < 0 ? 0 : (count < N ? count : N));
  }

  fusejit::Pack<Stored, N> elements_;
};

/// The sum of `value` over a row's threads, with the same bits in each of them.
///
/// Every thread of the row must make the call. A block of another shape fails an assertion.
///
/// @tparam Threads `blockDim.x`, a multiple of 32. If it is 32, a block may have several rows, one
/// for each `threadIdx.y`. Otherwise it has one.
template <int Threads>
FUSEJIT_DEVICE float row_sum(float value) {
  detail::check_block<Threads>();
  value = fusejit::row_sum<detail::RowSpec<4, Threads, Threads>>(value);
  if constexpr (Threads > warp_size) __syncthreads();  // The next call reuses the shared memory.
  return value;
}

/// Like row_sum(), for the greatest value. If any is NaN, so is the result.
template <int Threads>
FUSEJIT_DEVICE float row_max(float value) {
  detail::check_block<Threads>();
#pragma unroll
  for (int distance = warp_size / 2; distance > 0; distance /= 2)
    value = detail::max_or_nan(value, __shfl_xor_sync(0xffffffffU, value, distance));
  if constexpr (Threads > warp_size) {
    __shared__ alignas(16) float maxima[Threads / warp_size];
    if (threadIdx.x % warp_size == 0) maxima[threadIdx.x / warp_size] = value;
    __syncthreads();
#pragma unroll
    for (const float maximum : maxima) value = detail::max_or_nan(value, maximum);
    __syncthreads();
  }
  return value;
}

/// A row of floats, spread over the registers of the threads that share it.
///
/// The threads take packs of columns in turn, so a warp's accesses are contiguous. Which thread has
/// which column depends only on the template's arguments, so a row sums to the same bits wherever
/// it lies in memory.
///
/// @code
/// const auto values = Row<T, N, 128>::load(x + Row<T, N, 128>::start());
/// (values * rsqrtf((values * values).sum() / N + eps)).store(y + values.start());
/// @endcode
///
/// @tparam T The element type whose accesses should be 16 bytes wide. They are narrower if the
/// row's size in bytes is no multiple of 16. A row also loads and stores the other element types.
/// @tparam N The number of columns: any, up to 256 for each thread.
/// @tparam Threads As for row_sum().
template <class T, int N, int Threads>
class Row {
  static_assert(N > 0 && N <= 256 * Threads,
                "a Row has 1 to 256 columns for each thread; walk a wider one in Packs");
  using Packed = detail::RowSpec<sizeof(detail::Storage<T>), N, Threads>;

 public:
  /// The row that has `value` in every column. So a number can stand for a row in arithmetic.
  FUSEJIT_DEVICE Row(float value) : values_(Values::from([&](int, int) { return value; })) {}

  /// Which row this thread works on, if blocks take `blockDim.y` rows each, in order.
  static FUSEJIT_DEVICE long long index() {
    if constexpr (Threads > warp_size) return blockIdx.x;
    return int64{blockIdx.x} * blockDim.y + threadIdx.y;
  }

  /// Where that row starts in a contiguous tensor: `index() * N`.
  static FUSEJIT_DEVICE long long start() { return index() * N; }

  /// Reads `N` consecutive elements. Any address will do; one that is not aligned is slower.
  template <class Element>
  static FUSEJIT_DEVICE Row load(const Element* source) {
    using Stored = detail::Storage<Element>;
    const fusejit::Row<const Stored> row{reinterpret_cast<const Stored*>(source), 1};
    detail::check_block<Threads>();
    Slice<Packed, Stored> slice;
    if (slice.packs[0].is_aligned(row.data)) {
      slice = Slice<Packed, Stored>::load(row, 0);
    } else {
      for_each_pack<Packed>(0, [&](int p, int at) { slice.packs[p].load(row.data + at, 1); });
    }
    return Row(Values::from(slice));
  }

  /// Rounds the row to the target's type, and writes it as load() reads it.
  template <class Element>
  FUSEJIT_DEVICE void store(Element* target) const {
    using Stored = detail::Storage<Element>;
    const fusejit::Row<Stored> row{reinterpret_cast<Stored*>(target), 1};
    detail::check_block<Threads>();
    const auto slice = Slice<Packed, Stored>::from(values_);
    if (slice.packs[0].is_aligned(row.data)) {
      slice.store(row, 0);
    } else {
      for_each_pack<Packed>(0, [&](int p, int at) { slice.packs[p].store(row.data + at, 1); });
    }
  }

  /// The row of `function(value, other values...)`, column by column.
  ///
  /// The function is also called for columns past the row's end, whose results go unused, so it
  /// should only compute.
  template <class Function, class... Rows>
  FUSEJIT_DEVICE Row map(Function function, const Rows&... others) const {
    return Row(Values::from([&](int p, int i) {
      return function(values_(p, i), static_cast<const Row&>(others).values_(p, i)...);
    }));
  }

  /// The sum of the columns, in every thread. Every thread of the row must make the call.
  FUSEJIT_DEVICE float sum() const {
    return device::row_sum<Threads>(fold(0.0f, [](float a, float b) { return a + b; }));
  }

  /// Like sum(), for the greatest column. If any is NaN, so is the result.
  FUSEJIT_DEVICE float max() const {
    const auto greater = [](float a, float b) { return detail::max_or_nan(a, b); };
    return row_max<Threads>(fold(detail::minus_infinity(), greater));
  }

  /// Negates column by column.
  FUSEJIT_DEVICE Row operator-() const {
    return map([](float x) { return -x; });
  }
  /// Adds column by column.
  friend FUSEJIT_DEVICE Row operator+(const Row& a, const Row& b) {
    return a.map([](float x, float y) { return x + y; }, b);
  }
  /// Subtracts column by column.
  friend FUSEJIT_DEVICE Row operator-(const Row& a, const Row& b) {
    return a.map([](float x, float y) { return x - y; }, b);
  }
  /// Multiplies column by column.
  friend FUSEJIT_DEVICE Row operator*(const Row& a, const Row& b) {
    return a.map([](float x, float y) { return x * y; }, b);
  }
  /// Divides column by column. For a number, multiplying by its reciprocal is quicker.
  friend FUSEJIT_DEVICE Row operator/(const Row& a, const Row& b) {
    return a.map([](float x, float y) { return x / y; }, b);
  }

 private:
  using Values = Slice<Packed, fp32>;

  explicit FUSEJIT_DEVICE Row(const Values& values) : values_(values) {}

  template <class Merge>
  FUSEJIT_DEVICE float fold(float total, Merge merge) const {
    detail::check_block<Threads>();
    for_each_pack<Packed>(0, [&](int p, int /*column*/) {
      float part = values_(p, 0);
#pragma unroll
      for (int i = 1; i < Packed::pack; ++i) part = merge(part, values_(p, i));
      total = merge(total, part);
    });
    return total;
  }

  Values values_;
};

/// Waits until the previous kernel of the stream has ended, and its writes can be seen.
///
/// A kernel that calls this may be launched with `dependent_launch`, and then starts while the
/// previous one still runs. Call it before any access to global memory and before any return, and
/// do not mark pointers `__restrict__`, which lets the compiler move loads above the wait. It does
/// nothing in any other launch, or before sm_90.
FUSEJIT_DEVICE void wait_for_previous_kernel() { fusejit::wait_for_previous_kernel(); }

/// Lets the next kernel of the stream start early, if that has `dependent_launch`.
///
/// It takes effect once every block has called it or ended. The next kernel still sees all of this
/// one's writes after its wait. It does nothing before sm_90.
FUSEJIT_DEVICE void release_next_kernel() { fusejit::release_next_kernel(); }

}  // namespace fusejit::device
