/// Stands in for ATen/cuda/Atomic.cuh: atomic addition of each real type.
#ifndef FUSEJIT_ATOMIC_H
#define FUSEJIT_ATOMIC_H
#ifdef __CUDACC__

#include <cstdint>

#include <fusejit/aten/narrow.h>

namespace fusejit::narrow {

/// Adds to a value of one or two bytes, by exchanging the word that holds it.
template <class T>
__device__ void add_within_word(T* address, T value) {
  using Bits = std::conditional_t<sizeof(T) == 1, std::uint8_t, std::uint16_t>;
  const auto offset = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(address) % 4);
  auto* word = reinterpret_cast<unsigned*>(reinterpret_cast<char*>(address) - offset);
  for (unsigned expected = *word;;) {
    const auto before = static_cast<Bits>(expected >> 8 * offset);
    const auto after = same_bits<Bits>(static_cast<T>(same_bits<T>(before) + value));
    const auto flipped = static_cast<unsigned>(before ^ after) << 8 * offset;
    const unsigned found = atomicCAS(word, expected, expected ^ flipped);
    if (found == expected) return;
    expected = found;
  }
}

}  // namespace fusejit::narrow

template <int exponent_bits, int mantissa_bits>
__device__ fusejit::narrow::Float<exponent_bits, mantissa_bits> atomicAdd(
    fusejit::narrow::Float<exponent_bits, mantissa_bits>* address,
    std::remove_const_t<fusejit::narrow::Float<exponent_bits, mantissa_bits>> value) {
  using T = decltype(value);
  static_assert(sizeof(T) == 2);
  unsigned short expected, found = address->x;
  do {
    expected = found;
    found = atomicCAS(&address->x, expected, (T(expected, {}) + value).x);
  } while (found != expected);
  return T(found, {});
}

// As in torch, these give nothing back.
#define FUSEJIT_SMALL_INTEGER(T)                          \
  __device__ inline void atomicAdd(T* address, T value) { \
    fusejit::narrow::add_within_word(address, value);     \
  }
FUSEJIT_SMALL_INTEGER(bool)
FUSEJIT_SMALL_INTEGER(std::uint8_t)
FUSEJIT_SMALL_INTEGER(std::int8_t)
FUSEJIT_SMALL_INTEGER(std::int16_t)
#undef FUSEJIT_SMALL_INTEGER

__device__ inline void atomicAdd(std::int64_t* address, std::int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(address), static_cast<unsigned long long>(value));
}

template <class T>
__device__ auto gpuAtomicAdd(T* address, std::remove_const_t<T> value) {
  return atomicAdd(address, value);
}

template <class T>
__device__ void gpuAtomicAddNoReturn(T* address, std::remove_const_t<T> value) {
  atomicAdd(address, value);
}

#endif
#endif
