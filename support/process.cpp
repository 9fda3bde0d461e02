#include "support/process.hpp"

#include <atomic>
#include <cstdlib>
#include <thread>

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/error.hpp"

namespace fusejit {
namespace {

using namespace std::chrono_literals;

constexpr auto patience = 60s;

template <class Condition>
bool wait_until(Condition condition, std::chrono::nanoseconds limit) {
  const Stopwatch watch;
  while (!condition()) {
    if (watch.elapsed() > limit) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

/// Threads pass through a gate; whoever closes it waits for those inside to leave. It is made of
/// atomics alone, since a mutex or condition variable may not survive a fork.
struct Gate {
  std::atomic<int> inside = 0;
  std::atomic<int> closers = 0;

  bool try_enter() {
    if (closers > 0) return false;
    ++inside;
    if (closers == 0) return true;
    --inside;
    return false;
  }

  bool close_and_drain() {
    ++closers;
    return wait_until([this] { return inside == 0; }, patience);
  }
};

constinit Gate fork_gate;
constinit Gate exit_gate;
constinit std::atomic<bool> forked_mid_work = false;
constinit thread_local int fork_barriers = 0;
constinit thread_local bool drained_for_fork = true;
constinit thread_local bool compiling = false;
constinit thread_local bool exiting = false;

// A fork from inside a barrier is the driver starting a helper program. Waiting then could
// deadlock, and the child only calls exec.
void before_fork() {
  if (fork_barriers == 0) drained_for_fork = fork_gate.close_and_drain();
}

void after_fork_in_parent() {
  if (fork_barriers == 0) --fork_gate.closers;
}

void after_fork_in_child() {
  if (!drained_for_fork) forked_mid_work = true;
  fork_gate.inside = fork_barriers > 0 ? 1 : 0;
  fork_gate.closers = 0;
  exit_gate.inside = 0;
}

void before_exit() {
  if (!std::exchange(exiting, true) && !compiling) exit_gate.close_and_drain();
}

/// exit() destroys the calling thread's thread-locals before any static object. That is the only
/// hook that comes ahead of the statics NVRTC creates during the compile that is still running.
struct MainThreadExit {
  ~MainThreadExit() { before_exit(); }
};

[[gnu::constructor]] void install_hooks() {
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  if (gettid() == getpid()) {
    static thread_local const MainThreadExit hook;
  }
}

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::shared_ptr<void> memory_shared_with_forks(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

ForkBarrier::ForkBarrier() {
  if (forked_mid_work) {
    fail(ErrorKind::no_compiler,
         "this process was forked in the middle of a compile that ran for over a minute, so it "
         "cannot use fusejit; start it with exec or spawn instead");
  }
  if (fork_barriers == 0) {
    wait_until([] { return fork_gate.try_enter(); }, std::chrono::nanoseconds::max());
  }
  ++fork_barriers;
}

ForkBarrier::~ForkBarrier() {
  if (--fork_barriers == 0) --fork_gate.inside;
}

bool ForkBarrier::is_in_the_way() { return fork_gate.closers > 0; }

ExitBarrier::ExitBarrier() {
  if (!exit_gate.try_enter()) {
    // An exception in a detached thread would turn a clean exit into an abort, so first give the
    // process time to end. If it is still here, a destructor is probably joining this thread.
    if (!exiting && wait_until([] { return exit_gate.inside == 0; }, patience)) {
      std::this_thread::sleep_for(5s);
    }
    fail(ErrorKind::no_compiler, "cannot compile while the process is exiting");
  }
  compiling = true;
}

ExitBarrier::~ExitBarrier() {
  compiling = false;
  --exit_gate.inside;
}

void ExitBarrier::precede_destructors() { std::atexit(before_exit); }

}  // namespace fusejit
