// Copies from global to shared memory that run in the background.
#pragma once

#include "templates/core/prelude.cuh"

namespace fusejit {

// Copies 16 bytes between aligned addresses.
FUSEJIT_DEVICE void copy_to_shared(void* target, const void* source) {
  const unsigned address = __cvta_generic_to_shared(target);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}

// The same, but it reads only the first `bytes`, and tells the L2 that what follows is wanted soon.
FUSEJIT_DEVICE void copy_to_shared(void* target, const void* source, int bytes) {
  const unsigned address = __cvta_generic_to_shared(target);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(bytes)
               : "memory");
}

// Unless the source exists, it reads nothing and writes zeros.
FUSEJIT_DEVICE void copy_or_clear(void* target, const void* source, bool exists) {
  const unsigned address = __cvta_generic_to_shared(target);
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; "
      "}" ::"r"(address),
      "l"(source), "r"(unsigned{exists})
      : "memory");
}

// Makes a batch of this thread's copies since the last one.
FUSEJIT_DEVICE void end_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than the latest `pending` batches are under way.
template <int pending>
FUSEJIT_DEVICE void wait_for_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

FUSEJIT_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace fusejit
