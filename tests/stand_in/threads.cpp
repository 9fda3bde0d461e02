// A warp runs as far ahead of the others as barriers let it, so a missing one gives a wrong value.
#include "threads.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <csetjmp>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include <ucontext.h>

namespace {

constexpr std::size_t warp = 32, stack_bytes = 128 << 10;

struct Fiber {
  enum class State { ready, at_shuffle, at_block, at_cluster, done };

  std::unique_ptr<char[]> stack{new char[stack_bytes]};
  std::jmp_buf place;
  ThreadPlace index{};
  State state = State::done;
  unsigned long long given = 0, received = 0;
  int distance = 0;
};

using enum Fiber::State;

struct Block {
  std::deque<Fiber> fibers;
  std::jmp_buf scheduler;
  Fiber* running = nullptr;
  char* anchor = nullptr;
};

std::array<Block, 16> blocks;
thread_local Block* own = nullptr;
void (*kernel)(const void*);
const void* argument;
std::atomic<bool> has_failed;

[[gnu::noinline]] void suspend(Fiber::State state) {
  own->running->state = state;
  if (_setjmp(own->running->place) == 0) _longjmp(own->scheduler, 1);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
  own->running = &fiber;
  if (_setjmp(own->scheduler) == 0) _longjmp(fiber.place, 1);
}

void fiber_main() {
  for (;; kernel(argument)) suspend(done);
}

[[gnu::noinline]] void add_fiber() {
  own->running = &own->fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {own->running->stack.get(), 0, stack_bytes};
  makecontext(&context, fiber_main, 0);
  if (_setjmp(own->scheduler) == 0) setcontext(&context);
}

/// Until all of its lanes have ended or wait at a barrier.
void run_warp(std::size_t first, std::size_t end) {
  auto& lanes = own->fibers;
  for (bool shuffles = true; shuffles;) {
    shuffles = false;
    for (std::size_t i = first; i < end; ++i) {
      if (lanes[i].state == ready) resume(lanes[i]);
      shuffles |= lanes[i].state == at_shuffle;
    }
    for (std::size_t i = first; shuffles && i < end; ++i) {
      if (lanes[i].state == done) continue;
      const std::size_t other = i ^ static_cast<std::size_t>(lanes[i].distance);
      if (lanes[i].state != at_shuffle || other >= end || lanes[other].state == done)
        has_failed = true;
      lanes[i].received = other < end ? lanes[other].given : 0;
      lanes[i].state = ready;
    }
  }
}

void run_block(Index3 index, Index3 grid, const unsigned* size, std::barrier<>& cluster) {
  const std::size_t threads = std::size_t{size[0]} * size[1] * size[2];
  while (own->fibers.size() < threads) add_fiber();
  for (unsigned i = 0; i < threads; ++i) {
    own->fibers[i].index = {{i % size[0], i / size[0] % size[1], i / size[0] / size[1]},
                            index,
                            {size[0], size[1], size[2]},
                            grid};
    own->fibers[i].state = ready;
  }
  for (Fiber::State waits = ready; waits != done;) {
    for (std::size_t first = 0; first < threads; first += warp)
      run_warp(first, std::min(first + warp, threads));
    waits = own->fibers[0].state;
    for (std::size_t i = 0; i < threads; ++i) {
      if (own->fibers[i].state != waits) has_failed = true;
      if (own->fibers[i].state != done) own->fibers[i].state = ready;
    }
    if (waits == at_cluster) cluster.arrive_and_wait();
  }
  cluster.arrive_and_wait();
}

}  // namespace

bool run_grid(void (*function)(const void*), const void* its_argument, char* (*shared_anchor)(),
              const unsigned* grid, const unsigned* block, unsigned cluster) {
  kernel = function;
  argument = its_argument;
  has_failed = false;
  std::barrier<> meeting(cluster);
  const auto work = [&](unsigned rank) {
    own = &blocks.at(rank);
    own->anchor = shared_anchor();
    for (unsigned y = 0; y < grid[1]; ++y) {
      for (unsigned x = rank; x < grid[0]; x += cluster)
        run_block({x, y, 0}, {grid[0], grid[1], 1}, block, meeting);
    }
  };
  {
    std::vector<std::jthread> others;
    for (unsigned rank = 1; rank < cluster; ++rank) others.emplace_back(work, rank);
    work(0);
  }
  return !has_failed;
}

const ThreadPlace* thread_place() { return &own->running->index; }
void wait_for_block() { suspend(at_block); }
void wait_for_cluster() { suspend(at_cluster); }
void fail_assertion() { has_failed = true; }

unsigned long long shuffle_xor(unsigned long long value, int distance) {
  Fiber& fiber = *own->running;
  fiber.given = value;
  fiber.distance = distance;
  suspend(at_shuffle);
  return fiber.received;
}

void* in_block(void* shared, unsigned block) {
  return blocks.at(block).anchor + (static_cast<char*>(shared) - own->anchor);
}
