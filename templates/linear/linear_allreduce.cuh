// The sum over ranks of x W^T + bias.
//
// Each rank posts its part of every element to every rank's inbox, its own included, and then adds
// up what it has received in the order of the ranks. A packet is written in one piece, so it needs
// no fence, and any value can travel. Its reader empties it.
//
// Rounds alternate between the halves of an inbox. A rank can post for round r + 2 only after it
// has had everyone's packets of round r + 1, and so after everyone has finished round r.
//
// Blocks wait for other ranks' blocks, so the whole grid has to be resident, and the next kernel is
// not released early.
#include "templates/core/activations.cuh"
#include "templates/linear/product.cuh"

namespace fusejit {

using Packet = unsigned long long;

// Relaxed, and coherent with other GPUs and the host.
template <class T>
FUSEJIT_DEVICE volatile T& live(T& value) {
  return value;
}

FUSEJIT_DEVICE float poison() { return __int_as_float(0x7fffffff); }

FUSEJIT_DEVICE unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Only the first failure is reported.
FUSEJIT_DEVICE void report(RankState& state, RankReport& host, unsigned failure, int rank = -1) {
  if (atomicExch(&state.failed, 1) == 0 && live(host.failure) == RankReport::none)
    live(host.failure) = failure + 256 * (rank + 1);
}

class Exchange {
 public:
  FUSEJIT_DEVICE explicit Exchange(const ExchangeArgs& args)
      : args_(args), round_(live(args.state->round)), has_failed_(live(args.state->failed) != 0) {}

  FUSEJIT_DEVICE void post(int element, float part) const {
    if (has_failed_) return;
    const Packet packet = Packet{args_.tag} << 32 | __float_as_uint(part);
    // Each rank starts with another receiver, so that they do not all queue for one link.
    for (int i = 0, to = args_.rank; i < args_.ranks; ++i, to = to + 1 < args_.ranks ? to + 1 : 0)
      slot(to, args_.rank, element) = packet;
  }

  // NaN if a part does not come in time, or comes from another kind of call.
  FUSEJIT_DEVICE float collect(int element, unsigned long long deadline) const {
    if (has_failed_) return poison();
    Packet packets[max_ranks];
#pragma unroll
    for (int from = 0; from < max_ranks; ++from)
      packets[from] = from < args_.ranks ? slot(args_.rank, from, element) : 0;
    float sum = 0.0f;
#pragma unroll
    for (int from = 0; from < max_ranks; ++from) {
      if (from >= args_.ranks) break;
      const Packet packet = packets[from] != 0 ? packets[from] : await(from, element, deadline);
      if (packet >> 32 != args_.tag) {
        report(*args_.state, *args_.report,
               packet == 0 ? RankReport::timed_out : RankReport::mismatched, from);
        return poison();
      }
      slot(args_.rank, from, element) = 0;
      sum += __uint_as_float(unsigned(packet));
    }
    return sum;
  }

  // The last block to get here begins the next round.
  FUSEJIT_DEVICE void leave() const {
    __syncthreads();
    if (threadIdx.x == 0 &&
        atomicInc(&args_.state->finished_blocks, gridDim.x - 1) == gridDim.x - 1) {
      args_.state->round = round_ + 1;
    }
  }

 private:
  FUSEJIT_CONSTANT int max_ranks = sizeof(ExchangeArgs::inboxes) / sizeof(void*);

  FUSEJIT_DEVICE volatile Packet& slot(int to, int from, int element) const {
    return args_.inboxes[to][(round_ % 2 * args_.ranks + from) * args_.capacity + element];
  }

  FUSEJIT_DEVICE Packet await(int from, int element, unsigned long long deadline) const {
    for (unsigned turn = 1;; ++turn) {
      const bool gives_up =
          turn % 64 == 0 && (nanoseconds() > deadline || live(args_.state->failed) != 0);
      const Packet packet = slot(args_.rank, from, element);
      if (packet != 0 || gives_up) return packet;
    }
  }

  const ExchangeArgs& args_;
  unsigned round_;
  bool has_failed_;
};

// `out` is contiguous. With one rank this is a plain product, of any number of rows.
template <class Spec, class T = typename Spec::dtype>
__global__ void __launch_bounds__(Spec::warps* warp_size, Spec::resident_blocks)
    linear_allreduce(const __grid_constant__ LinearArgs args,
                     const __grid_constant__ ExchangeArgs peers) {
  __shared__ typename ProductTile<Spec>::Shared shared;
  T* const out = static_cast<T*>(args.out.data) + peers.first_row * args.out_features;
  const unsigned tiles = (peers.rows + Spec::rows - 1) / Spec::rows * args.row_tiles.value;
  wait_for_previous_kernel();
  const Exchange exchange(peers);

#pragma unroll 1
  for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x) {
    const ProductTile<Spec> tile(args, shared, index, peers.first_row,
                                 peers.first_row + peers.rows);
    tile.template compute<none>([&](Row<T> /*out*/, int64 row, int column, float part) {
      const int64 element = (row - peers.first_row) * args.out_features + column;
      peers.ranks == 1 ? store_one(out + element, part) : exchange.post(element, part);
    });
    __syncthreads();
  }
  if (peers.ranks == 1) return;

  const unsigned long long deadline = nanoseconds() + peers.timeout_ns;
#pragma unroll 1
  for (int element = blockIdx.x * blockDim.x + threadIdx.x;
       element < peers.rows * args.out_features; element += gridDim.x * blockDim.x) {
    store_one(out + element, exchange.collect(element, deadline));
  }
  if (peers.rows == 0 && threadIdx.x == 0) {  // An empty call exchanges one packet.
    exchange.post(0, 0.0f);
    exchange.collect(0, deadline);
  }
  exchange.leave();
}

// NCCL neither times out nor compares calls, so these two run before and after it. The first tells
// the host's watchdog that a call is running, and leaves numbers whose maxima over the ranks are
// unchanged only if all ranks agree.
template <class Spec>
__global__ void before_nccl(const NcclGuardArgs args) {
  wait_for_previous_kernel();
  unsigned long long* shape = args.state->shape;
  shape[0] = args.count;
  shape[1] = ~args.count;
  shape[2] = args.kind;
  shape[3] = ~args.kind;
  live(args.report->nccl_round) = unsigned(nanoseconds()) | 1;
}

template <class Spec, class T = typename Spec::dtype>
__global__ void after_nccl(const NcclGuardArgs args) {
  wait_for_previous_kernel();
  const unsigned long long* shape = args.state->shape;
  bool has_failed = false;
  if (threadIdx.x == 0) {
    live(args.report->nccl_round) = 0;
    has_failed = live(args.report->failure) != RankReport::none || shape[0] != ~shape[1] ||
                 shape[2] != ~shape[3];
    if (has_failed) report(*args.state, *args.report, RankReport::mismatched);
  }
  if (!__syncthreads_or(has_failed)) return;
  for (unsigned long long i = threadIdx.x; i < args.count; i += blockDim.x)
    store_one(static_cast<T*>(args.out) + i, poison());
}

}  // namespace fusejit
