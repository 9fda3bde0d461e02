/// Living inside someone else's process: its environment, its forks and its exit.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

namespace fusejit {

/// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

/// Holds back fork() in other threads while it lives, so that a child inherits no held lock and no
/// half-finished compile. Every path that takes a lock holds one; the hot path takes no lock.
///
/// A fork waits a minute at most. In a child forked after that, the constructor throws.
class ForkBarrier {
 public:
  ForkBarrier();
  ~ForkBarrier();
  ForkBarrier(const ForkBarrier&) = delete;
  ForkBarrier& operator=(const ForkBarrier&) = delete;

  /// Whether a fork is being held back, so that a wait which can be given up should be.
  static bool is_in_the_way();
};

/// Holds back exit() in other threads while it lives, because exit runs NVRTC's static destructors
/// under a compile's feet. Once exit has begun, the constructor waits for the process to end, and
/// throws if it does not.
class ExitBarrier {
 public:
  ExitBarrier();
  ~ExitBarrier();
  ExitBarrier(const ExitBarrier&) = delete;
  ExitBarrier& operator=(const ExitBarrier&) = delete;

  /// Makes exit() wait before it runs the destructors that have been registered so far.
  static void precede_destructors();
};

/// Zeroed memory that children forked later share with their parent.
std::shared_ptr<void> memory_shared_with_forks(std::size_t bytes);

/// A T in such memory. It should hold only lock-free atomics.
template <class T>
std::shared_ptr<T> make_shared_with_forks() {
  const std::shared_ptr<void> memory = memory_shared_with_forks(sizeof(T));
  return {memory, new (memory.get()) T()};
}

class Stopwatch {
 public:
  std::chrono::nanoseconds elapsed() const { return std::chrono::steady_clock::now() - start_; }
  double milliseconds() const {
    return std::chrono::duration<double, std::milli>(elapsed()).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace fusejit
