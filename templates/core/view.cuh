// Reading and writing a View. A tensor that a thread touches once, such as a bias, has its type
// looked up at run time, so that its presence and its type need no kernel of their own.
#pragma once

#include "templates/core/prelude.cuh"
#include "templates/core/view.h"

namespace fusejit {

FUSEJIT_DEVICE unsigned operator/(unsigned n, const Divisor& by) {
  return (n + __umulhi(n, by.multiplier)) >> by.shift;
}

FUSEJIT_DEVICE unsigned operator%(unsigned n, const Divisor& by) { return n - n / by * by.value; }

// Signed indices would take twice the instructions.
FUSEJIT_DEVICE int64 offset_in(const View& view, unsigned i, unsigned j = 0, unsigned k = 0,
                               unsigned l = 0) {
  return i * view.stride[0] + j * view.stride[1] + k * view.stride[2] + l * view.stride[3];
}

template <class T, class... Index>
FUSEJIT_DEVICE T* address(const View& view, Index... index) {
  return static_cast<T*>(view.data) + offset_in(view, index...);
}

// Makes the compiler work out here what depends on a value, rather than before a loop and keep it
// in registers. It emits no instruction.
FUSEJIT_DEVICE unsigned afresh(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// N elements of any storage type. Nothing waits for their loads until they are converted to floats.
template <int N>
class Elements {
 public:
  // Those past the first `real` are 0, as are all of an absent tensor.
  FUSEJIT_DEVICE Elements(const View& view, int64 offset, int64 stride = 0, int real = N)
      : type_(view.type) {
    if (view.data == nullptr) real = 0;
    load(wide_, static_cast<fp32*>(view.data) + offset, stride,
         type_ == View::Type::fp32 ? real : 0);
    load(narrow_, static_cast<bf16*>(view.data) + offset, stride,
         type_ == View::Type::fp32 ? 0 : real);
  }

  FUSEJIT_DEVICE float operator[](int i) const {
    const float unless_fp16 = __uint_as_float(wide_[i] | narrow_[i] << 16);
    return type_ == View::Type::fp16 ? fp16::unpack(narrow_[i], 0) : unless_fp16;
  }

 private:
  template <class T>
  static FUSEJIT_DEVICE void load(unsigned (&bits)[N], const T* source, int64 stride, int real) {
#pragma unroll
    for (int i = 0; i < N; ++i, source += stride) {
      if (i < real) bits[i] = source->bits;
    }
  }

  // If they shared registers, the load that is skipped would wait for the other.
  unsigned wide_[N] = {}, narrow_[N] = {};
  View::Type type_;
};

template <class T>
FUSEJIT_DEVICE Pack<T, 1> load_one(const T* source) {
  Pack<T, 1> pack;
  pack.load(source);
  return pack;
}

template <class T>
FUSEJIT_DEVICE void store_one(T* target, float value) {
  Pack<T, 1>::from([&](int) { return value; }).store(target);
}

// Rounds to the tensor's type. It does nothing if the tensor is absent.
template <class... Index>
FUSEJIT_DEVICE void write(float value, const View& view, Index... index) {
  if (view.data == nullptr) return;
  if (view.type == View::Type::fp32) store_one(address<fp32>(view, index...), value);
  if (view.type == View::Type::fp16) store_one(address<fp16>(view, index...), value);
  if (view.type == View::Type::bf16) store_one(address<bf16>(view, index...), value);
}

// wait_for_previous_kernel(), once these addresses and offsets are worked out. The compiler would
// leave that until after the wait, where it no longer overlaps the previous kernel. No address has
// all of its bits set, so this always waits.
template <class... Offsets>
FUSEJIT_DEVICE void wait_when_ready(const void* address, Offsets... others) {
  if ((int64(address) & ... & int64(others)) != -1) wait_for_previous_kernel();
}

// Where a row of the batch keeps its state. It is negative if `indices` names no slot.
FUSEJIT_DEVICE int slot_of(const View& indices, int row, int slots) {
  const int slot = indices.data == nullptr ? row : *address<int>(indices, row);
  return slot < slots ? slot : -1;
}

}  // namespace fusejit
