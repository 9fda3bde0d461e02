// Messages between the blocks of a cluster. A block waits for those that it expects on a barrier in
// its own shared memory. The cluster's own barrier would have to fence all of global memory too.
#pragma once

#include "templates/core/prelude.cuh"

namespace fusejit {

class Mailbox {
 public:
  // One thread of each block calls this, and then every thread calls join_cluster().
  FUSEJIT_DEVICE void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(address(this)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // One thread of each block calls this in each round.
  FUSEJIT_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address(this)), "r"(bytes)
                 : "memory");
  }

  // Writes to the same place in the shared memory of the cluster's `block`.
  FUSEJIT_DEVICE void send(unsigned* place, unsigned block, unsigned word) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 :
                 : "r"(in_block(place, block)), "r"(word), "r"(in_block(this, block))
                 : "memory");
  }

  FUSEJIT_DEVICE void wait(int round) {
    for (unsigned is_over = 0; is_over == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(is_over)
          : "r"(address(this)), "r"(round & 1)
          : "memory");
    }
  }

 private:
  static FUSEJIT_DEVICE unsigned address(const void* shared) {
    return static_cast<unsigned>(__cvta_generic_to_shared(shared));
  }

  static FUSEJIT_DEVICE unsigned in_block(const void* shared, unsigned block) {
    unsigned remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address(shared)), "r"(block));
    return remote;
  }

  unsigned long long barrier_;
};

// No block may send to another until that has opened its mailboxes.
FUSEJIT_DEVICE void join_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

}  // namespace fusejit
