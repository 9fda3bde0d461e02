#include "libraries/nccl.hpp"

#include <atomic>
#include <mutex>
#include <thread>

#include "support/log.hpp"
#include "support/process.hpp"

namespace fusejit {

using namespace nccl;
using namespace std::chrono_literals;

/// The watchdog has a share in this, since NCCL keeps it waiting for as long as a graph holds one
/// of the communicator's calls.
struct Nccl::Shared {
  static bool is_sound(int result) { return result == success || result == in_progress; }

  /// The communicator does not block, so a call may go on in the background. This waits for it.
  int settled(int result, std::chrono::milliseconds limit) const {
    for (const Stopwatch watch;
         result == in_progress && watch.elapsed() < limit && !has_failed();) {
      if (const int asking = get_state(handle, &result); asking != success) return asking;
      std::this_thread::yield();
    }
    return result;
  }

  std::string describe(int result) const {
    return result == in_progress ? "the other ranks did not answer in time" : explain(result);
  }

  bool has_failed() const { return std::atomic_ref(report->failure) != RankReport::none; }

  void record(RankReport::Failure failure) const {
    unsigned expected = RankReport::none;
    std::atomic_ref(report->failure).compare_exchange_strong(expected, failure);
  }

  /// Records any failure. While a call holds the handle, it reports none but a time-out.
  int poll() {
    const unsigned round = std::atomic_ref(report->nccl_round);
    if (round != std::exchange(watched_round, round)) running = {};
    if (round != 0 && running.elapsed() > timeout) record(RankReport::timed_out);
    const std::unique_lock lock(mutex, std::try_to_lock);
    int state = in_progress;
    if (lock && (get_state(handle, &state) != success || !is_sound(state))) {
      log::warn("NCCL failed: {}", explain(state));
      record(RankReport::nccl_failed);
    }
    return state;
  }

  void watch() {
    const auto waits = [&] {
      std::this_thread::sleep_for(10ms);
      return !has_failed();
    };
    while (!is_closing && waits()) poll();
    // This stays in progress while a graph holds a call, and its replays still need watching.
    if (!has_failed() && !is_sound(finalize(handle))) record(RankReport::nccl_failed);
    while (!has_failed() && poll() != success && waits()) {
    }
    // Before NCCL 2.23, a call can be stuck with the lock until the abort frees it.
    const std::unique_lock lock(mutex, 1s);
    (has_failed() ? abort : destroy)(handle);
  }

  SharedLibrary library;
  FUSEJIT_IMPORT_AS(GetUniqueId, get_unique_id, ncclGetUniqueId);
  FUSEJIT_IMPORT_AS(Join, join, ncclCommInitRankConfig);
  FUSEJIT_IMPORT_AS(GetState, get_state, ncclCommGetAsyncError);
  FUSEJIT_IMPORT_AS(End, finalize, ncclCommFinalize);
  FUSEJIT_IMPORT_AS(End, destroy, ncclCommDestroy);
  FUSEJIT_IMPORT_AS(End, abort, ncclCommAbort);
  FUSEJIT_IMPORT_AS(Group, start_group, ncclGroupStart);
  FUSEJIT_IMPORT_AS(Group, end_group, ncclGroupEnd);
  FUSEJIT_IMPORT_AS(AllReduce, all_reduce, ncclAllReduce);
  FUSEJIT_IMPORT_AS(Explain, explain, ncclGetErrorString);

  Handle handle = nullptr;
  std::shared_ptr<RankReport> report = {};
  std::chrono::milliseconds timeout = {};
  std::timed_mutex mutex = {};  ///< Held while the handle is used. After a failure, nobody may.
  std::atomic<bool> is_closing = false;
  unsigned watched_round = 0;
  Stopwatch running = {};
};

OptionalLibrary Nccl::library() {
  return {{"libnccl.so.2"}, "nccl", "install NCCL 2.14 or later, or set FUSEJIT_NCCL to it"};
}

Nccl::Nccl(const fs::path& setting) : shared_(new Shared{library().open(setting)}) {}

Nccl::~Nccl() {
  if (!watchdog_ended_.valid()) return;
  shared_->is_closing = true;
  // The thread that ended may hold on to the rest for a moment.
  if (watchdog_ended_.wait_for(2s) == std::future_status::ready) shared_->report.reset();
}

std::string Nccl::new_id() const {
  UniqueId id{};
  if (const int result = shared_->get_unique_id(&id); result != success)
    fail(ErrorKind::communication, "NCCL cannot start: {}", shared_->describe(result));
  return {id.bytes.begin(), id.bytes.end()};
}

void Nccl::join(const std::string& id, int rank, int size, std::chrono::milliseconds timeout,
                std::shared_ptr<RankReport> report) {
  Shared& shared = *shared_;
  shared.timeout = timeout;
  shared.report = std::move(report);
  UniqueId unique{};
  id.copy(unique.bytes.data(), unique.bytes.size());
  Settings settings;
  // NCCL takes some seconds to survey a machine, however short the wait for a call may be.
  const int result =
      shared.settled(shared.join(&shared.handle, size, unique, rank, &settings), timeout + 60s);
  if (result != success) {
    if (shared.handle != nullptr) shared.abort(shared.handle);
    fail(ErrorKind::communication, "NCCL cannot connect the ranks: {}", shared.describe(result));
  }
  std::packaged_task<void()> watchdog([kept = shared_] { kept->watch(); });
  watchdog_ended_ = watchdog.get_future();
  std::thread(std::move(watchdog)).detach();
}

void Nccl::all_reduce(Stream stream, std::span<const Reduction> reductions) const {
  Shared& shared = *shared_;
  const std::scoped_lock lock(shared.mutex);
  if (shared.has_failed()) fail(ErrorKind::communication, "an earlier call has failed");
  int result = shared.start_group();
  for (const auto& [data, count, type, operation] : reductions) {
    if (Shared::is_sound(result))
      result = shared.all_reduce(data, data, count, type, operation, shared.handle, stream);
  }
  const int ending = shared.end_group();
  if (Shared::is_sound(result)) result = shared.settled(ending, shared.timeout);
  if (result == success) return;
  shared.record(result == in_progress ? RankReport::timed_out : RankReport::nccl_failed);
  fail(ErrorKind::communication, "NCCL's all-reduce failed: {}", shared.describe(result));
}

}  // namespace fusejit
