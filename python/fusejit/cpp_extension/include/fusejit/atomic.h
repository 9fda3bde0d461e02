/// Stands in for ATen/cuda/Atomic.cuh: atomic addition of each floating-point type.
#ifndef FUSEJIT_ATOMIC_H
#define FUSEJIT_ATOMIC_H
#ifdef __CUDACC__

#include <fusejit/aten/narrow.h>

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

template <class T>
__device__ T gpuAtomicAdd(T* address, std::remove_const_t<T> value) {
  return atomicAdd(address, value);
}

template <class T>
__device__ void gpuAtomicAddNoReturn(T* address, std::remove_const_t<T> value) {
  atomicAdd(address, value);
}

#endif
#endif
