/// CUDA's threads on the host. Each block of a cluster is an OS thread, so that shared memory can
/// be thread_local, and each of its threads is a fiber.
#pragma once

struct Index3 {
  unsigned x, y, z;
};

struct ThreadPlace {
  Index3 thread, block, block_size, grid_size;
};

extern "C" {

/// False if the threads came to wait for each other in vain, or failed an assertion.
bool run_grid(void (*function)(const void*), const void* argument, char* (*shared_anchor)(),
              const unsigned* grid, const unsigned* block, unsigned cluster);

const ThreadPlace* thread_place();
unsigned long long shuffle_xor(unsigned long long value, int distance);
void wait_for_block();
void wait_for_cluster();
void* in_block(void* shared, unsigned block);
void fail_assertion();
}
