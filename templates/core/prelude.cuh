// What every built-in kernel starts from: storage types, packed loads and stores, warp sums and
// dependent launch. It includes no toolkit header, so the NVRTC library alone is enough to compile
// it.
#pragma once

#define FUSEJIT_DEVICE __device__ __forceinline__

// Declares a constant outside a function. NVRTC gives a plain one a place in device memory, which
// the driver then has to allocate and fill when it loads the kernel.
#define FUSEJIT_CONSTANT __attribute__((device_builtin)) static constexpr

namespace fusejit {

using int64 = long long;

FUSEJIT_CONSTANT int warp_size = 32;
FUSEJIT_CONSTANT int max_access_bytes = 16;

// Each storage type converts between floats and the elements of a 32-bit word, low element first.

struct fp32 {
  unsigned bits;

  static FUSEJIT_DEVICE float unpack(unsigned word, int /*index*/) { return __uint_as_float(word); }
  static FUSEJIT_DEVICE unsigned pack(const float* values) { return __float_as_uint(values[0]); }
};

struct fp16 {
  unsigned short bits;

  static FUSEJIT_DEVICE float unpack(unsigned word, int index) {
    const auto half = static_cast<unsigned short>(word >> (16 * index));
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
  }
  static FUSEJIT_DEVICE unsigned pack(const float* values) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
    return word;
  }
};

struct bf16 {
  unsigned short bits;

  static FUSEJIT_DEVICE float unpack(unsigned word, int index) {
    return __uint_as_float(index == 0 ? word << 16 : word & 0xffff0000U);
  }
  static FUSEJIT_DEVICE unsigned pack(const float* values) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
    return word;
  }
};

// `value` as it would be after a trip through memory as a T.
template <class T>
FUSEJIT_DEVICE float round_to(float value) {
  const float values[2] = {value, 0.0f};
  return T::unpack(T::pack(values), 0);
}

// N consecutive elements, held in registers as they lie in memory. A new one is all zeros.
template <class T, int N>
class Pack {
 public:
  // Rounds value_at(0) ... value_at(N - 1) to T.
  template <class ValueAt>
  static FUSEJIT_DEVICE Pack from(ValueAt value_at) {
    float values[words * per_word] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value_at(i);
    Pack pack;
#pragma unroll
    for (int w = 0; w < words; ++w) pack.word_[w] = T::pack(values + w * per_word);
    return pack;
  }

  FUSEJIT_DEVICE float operator[](int i) const {
    return T::unpack(word_[i / per_word], i % per_word);
  }

  FUSEJIT_DEVICE unsigned word(int i) const { return word_[i]; }

  // In the widest accesses. The address is aligned to the pack's size, or to 16 bytes if less.
  FUSEJIT_DEVICE void load(const T* source) {
    if constexpr (bytes < 4) {
      load(source, 1);
    } else {
#pragma unroll
      for (int i = 0; i < accesses; ++i)
        as_access()[i] = reinterpret_cast<const Access*>(source)[i];
    }
  }

  // 16 bytes of global memory that will not be read again, though what follows them will be.
  FUSEJIT_DEVICE void load_once(const T* source) {
    static_assert(bytes == max_access_bytes);
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word_[0]), "=r"(word_[1]), "=r"(word_[2]), "=r"(word_[3])
                 : "l"(source));
  }

  FUSEJIT_DEVICE void store(T* target) const {
    if constexpr (bytes < 4) {
      store(target, 1);
    } else {
#pragma unroll
      for (int i = 0; i < accesses; ++i) reinterpret_cast<Access*>(target)[i] = as_access()[i];
    }
  }

  // For where the compiler would make four stores of 16 bytes.
  FUSEJIT_DEVICE void store_to_global(T* target) const {
    if constexpr (bytes == max_access_bytes) {
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(target), "r"(word_[0]), "r"(word_[1]), "r"(word_[2]), "r"(word_[3])
                   : "memory");
    } else {
      store(target);
    }
  }

  // The elements in [begin, end), one by one, for any alignment and stride. They must be zero.
  FUSEJIT_DEVICE void load(const T* source, int64 stride, int begin = 0, int end = N) {
#pragma unroll
    for (int i = 0; i < N; ++i, source += stride) {
      const unsigned bits = i >= begin && i < end ? source->bits : 0U;
      word_[i / per_word] |= bits << shift(i);
    }
  }

  FUSEJIT_DEVICE void store(T* target, int64 stride, int begin = 0, int end = N) const {
#pragma unroll
    for (int i = 0; i < N; ++i, target += stride) {
      if (i >= begin && i < end) target->bits = word_[i / per_word] >> shift(i);
    }
  }

  // Whether `address` suits the widest accesses.
  static FUSEJIT_DEVICE bool is_aligned(const T* address) {
    return reinterpret_cast<unsigned long long>(address) % access_bytes == 0;
  }

  // Makes the compiler unpack the elements again when they are next used, rather than keep them as
  // floats in twice the registers. It emits no instruction.
  FUSEJIT_DEVICE void keep_packed() {
#pragma unroll
    for (unsigned& word : word_) asm volatile("" : "+r"(word));
  }

 private:
  FUSEJIT_CONSTANT int bytes = N * sizeof(T);
  FUSEJIT_CONSTANT int per_word = 4 / sizeof(T);
  FUSEJIT_CONSTANT int words = (bytes + 3) / 4;
  FUSEJIT_CONSTANT int access_bytes = words % 4 == 0 ? max_access_bytes : words % 2 == 0 ? 8 : 4;
  FUSEJIT_CONSTANT int accesses = words * 4 / access_bytes;

  struct alignas(access_bytes) Access {
    unsigned word[access_bytes / 4];
  };

  static FUSEJIT_DEVICE int shift(int i) { return i % per_word * 8 * sizeof(T); }
  FUSEJIT_DEVICE Access* as_access() { return reinterpret_cast<Access*>(word_); }
  FUSEJIT_DEVICE const Access* as_access() const { return reinterpret_cast<const Access*>(word_); }

  alignas(Access) unsigned word_[words] = {};
};

// The sum over each aligned group of `lanes` lanes, in every lane of the group.
template <int lanes>
FUSEJIT_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffU, value, distance);
  }
  return value;
}

// Under dependent launch a kernel starts while the previous one still runs. Call this before any
// access to global memory and before any return. Pointers must not be __restrict__: the compiler
// would be free to move their loads above the wait.
FUSEJIT_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start. It sees our writes all the same, since its wait lasts until we end.
FUSEJIT_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace fusejit
