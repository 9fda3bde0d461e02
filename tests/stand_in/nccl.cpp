// A stand-in for libnccl.so.2 that reduces between two ranks through a shared file, in stream
// order. Unlike the real one, it lets them share a GPU. Like it, it waits for ever for a rank that
// does not come, until it is aborted.
//
// STAND_IN_NCCL_FOLDER is where the file goes.
#include <atomic>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>

#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "libraries/nccl_api.hpp"

namespace {

using namespace fusejit::nccl;

constexpr std::size_t most_bytes = 4 << 20;

struct Board {
  std::array<std::atomic<unsigned>, 2> posted;
  std::array<std::array<std::array<char, most_bytes>, 2>, 2> parts;  // By turn and by rank.
};

struct Rank {
  Board* board;
  std::size_t index;
  void* staging = nullptr;
  unsigned turn = 0;
  int polls = 0;
  std::atomic<bool> aborted = false;
};

struct Step {
  Rank& rank;
  std::size_t count;
  DataType type;
  Reduction reduction;
};

std::atomic<int> next_result = success, sums = 0;
std::atomic<long> last_count = 0, last_type = 0;

std::size_t size_of(DataType type) { return type == uint64 ? 8 : type == fp32 ? 4 : 2; }

template <class T, class Combine>
void combine(const Step& step, const Board& board, Combine both) {
  for (std::size_t i = 0; i < step.count; ++i) {
    std::array<T, 2> parts{};
    for (std::size_t r = 0; r < 2; ++r)
      std::memcpy(&parts[r], &board.parts[step.rank.turn % 2][r][i * sizeof(T)], sizeof(T));
    static_cast<T*>(step.rank.staging)[i] = both(parts[0], parts[1]);
  }
}

std::uint16_t add_bf16(std::uint16_t a, std::uint16_t b) {
  const auto wide = [](std::uint32_t bits) { return std::bit_cast<float>(bits << 16); };
  const auto sum = std::bit_cast<std::uint32_t>(wide(a) + wide(b));
  return static_cast<std::uint16_t>((sum + 0x7fff + (sum >> 16 & 1)) >> 16);
}

void reduce(void* argument) {
  const Step& step = *static_cast<Step*>(argument);
  Rank& rank = step.rank;
  Board& board = *rank.board;
  std::memcpy(board.parts[++rank.turn % 2][rank.index].data(), rank.staging,
              step.count * size_of(step.type));
  board.posted[rank.index] = rank.turn;
  while (board.posted[1 - rank.index] < rank.turn) {
    if (rank.aborted) return;
    std::this_thread::yield();
  }
  if (step.reduction == maximum && step.type == uint64)
    combine<std::uint64_t>(step, board, [](auto a, auto b) { return std::max(a, b); });
  if (step.reduction != sum) return;
  if (step.type == fp32) combine<float>(step, board, std::plus());
#ifdef __FLT16_MAX__
  if (step.type == fp16) combine<_Float16>(step, board, std::plus());
#endif
  if (step.type == bf16) combine<std::uint16_t>(step, board, add_bf16);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-named-parameter)
extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  const char* folder = std::getenv("STAND_IN_NCCL_FOLDER");
  if (folder == nullptr) return system_error;
  (std::string(folder) + "/XXXXXX").copy(id->bytes.data(), id->bytes.size() - 1);
  const int file = mkstemp(id->bytes.data());
  const bool is_made = ftruncate(file, sizeof(Board)) == 0;
  close(file);
  return is_made ? success : system_error;
}

int ncclCommInitRankConfig(Handle* handle, int ranks, UniqueId id, int rank, Settings* settings) {
  const int file = open(id.bytes.data(), O_RDWR);
  void* board = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (ranks != 2 || board == MAP_FAILED || settings->blocking != 0) return system_error;
  auto* made = new Rank{static_cast<Board*>(board), static_cast<std::size_t>(rank)};
  *handle = made;
  return cuMemHostAlloc(&made->staging, most_bytes, 0) == CUDA_SUCCESS ? in_progress : system_error;
}

int ncclCommGetAsyncError(Handle handle, int* state) {
  *state = ++static_cast<Rank*>(handle)->polls < 3 ? in_progress : success;
  return success;
}

int ncclAllReduce(const void* from, void* to, std::size_t count, DataType type, Reduction reduction,
                  Handle handle, CUstream stream) {
  if (const int result = next_result.exchange(success); result != success) return result;
  Rank& rank = *static_cast<Rank*>(handle);
  const std::size_t bytes = count * size_of(type);
  if (reduction == sum) {
    ++sums;
    last_count = static_cast<long>(count);
    last_type = type;
  }
  // A graph may run the step again at any time, so it is never freed.
  const bool is_queued =
      bytes <= most_bytes &&
      cuMemcpyDtoHAsync(rank.staging, std::bit_cast<CUdeviceptr>(from), bytes, stream) == 0 &&
      cuLaunchHostFunc(stream, reduce, new Step{rank, count, type, reduction}) == 0 &&
      cuMemcpyHtoDAsync(std::bit_cast<CUdeviceptr>(to), rank.staging, bytes, stream) == 0;
  return is_queued ? success : system_error;
}

int ncclCommAbort(Handle handle) {
  static_cast<Rank*>(handle)->aborted = true;
  return success;
}

int ncclCommFinalize(Handle) { return success; }
int ncclCommDestroy(Handle) { return success; }
int ncclGroupStart() { return success; }
int ncclGroupEnd() { return in_progress; }
const char* ncclGetErrorString(int) { return "the stand-in refused"; }

// For the tests.
int stand_in_sums() { return sums; }
long stand_in_last_count() { return last_count; }
long stand_in_last_type() { return last_type; }
void stand_in_fail_next() { next_result = system_error; }

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-named-parameter)
