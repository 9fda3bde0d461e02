// Reductions over a row. Each thread adds its own values to an accumulator, and reduce_row then
// merges those: by shuffles within a warp, and through shared memory within a block or a cluster.
#pragma once

#include "templates/fused/cluster.cuh"
#include "templates/fused/functions.cuh"

namespace fusejit {

// Merges `value` over each aligned group of `lanes` lanes, with the same bits in all of them.
template <int lanes, class V, class Merge>
FUSEJIT_DEVICE V across_lanes(V value, Merge merge) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = merge(value, __shfl_xor_sync(0xffffffffU, value, distance));
  return value;
}

template <class V>
struct Sum {
  V value = 0;

  FUSEJIT_DEVICE void add(V x) { value += x; }
  FUSEJIT_DEVICE void merge(Sum other) { add(other.value); }
  template <int lanes>
  FUSEJIT_DEVICE void merge_lanes() {
    value = across_lanes<lanes>(value, [](V a, V b) { return a + b; });
  }
};

FUSEJIT_DEVICE float lowest(float) { return -infinity; }
FUSEJIT_DEVICE int64 lowest(int64) { return -0x7fffffffffffffffLL - 1; }

template <class V>
struct Maximum {
  V value = lowest(V());

  FUSEJIT_DEVICE void add(V x) { value = greater_of(value, x); }
  FUSEJIT_DEVICE void merge(Maximum other) { add(other.value); }
  template <int lanes>
  FUSEJIT_DEVICE void merge_lanes() {
    value = across_lanes<lanes>(value, [](V a, V b) { return greater_of(a, b); });
  }
};

// The maximum, and the sum of exp(x - maximum), in one pass. A thread previews the values that it
// has, rescales what it had summed so far, and then adds them.
template <class V>
struct SumExp {
  float value = 0.0f, maximum = -infinity;
  float previewed = -infinity;

  FUSEJIT_DEVICE void preview(float x) { previewed = greater_of(previewed, x); }
  FUSEJIT_DEVICE void rescale() {
    const float old = maximum;
    maximum = previewed;
    value *= term(old);
  }
  FUSEJIT_DEVICE void add(float x) { value += term(x); }

  FUSEJIT_DEVICE void merge(SumExp other) {
    preview(other.maximum);
    rescale();
    value += other.value * term(other.maximum);
  }
  template <int lanes>
  FUSEJIT_DEVICE void merge_lanes() {
    previewed = across_lanes<lanes>(maximum, [](float a, float b) { return greater_of(a, b); });
    rescale();
    value = across_lanes<lanes>(value, [](float a, float b) { return a + b; });
  }

 private:
  // Values that are all -inf add up to 0.
  FUSEJIT_DEVICE float term(float x) const {
    return power_of_two((x - (maximum == -infinity ? 0.0f : maximum)) * log2_e);
  }
};

// Each stage has two, for the even and the odd turns of a loop.
template <class Spec>
FUSEJIT_DEVICE Mailbox& mailbox(int stage, int turn) {
  __shared__ Mailbox all[Spec::stages][2];
  return all[stage][turn & 1];
}

template <class Spec>
FUSEJIT_DEVICE void open_mailboxes() {
  for (unsigned i = threadIdx.x; i < 2 * Spec::stages; i += Spec::row_threads)
    mailbox<Spec>(i / 2, i).open();
  join_cluster();
}

// One result from each warp of a row. `id` gives each reduction of a kernel memory of its own.
template <class Spec, int id, class Accumulator>
struct WarpResults {
  FUSEJIT_CONSTANT int block_warps = Spec::row_threads / warp_size;
  FUSEJIT_CONSTANT int count = block_warps * Spec::cluster;

  struct Words {
    unsigned at[sizeof(Accumulator) / 4];
  };
  static_assert(sizeof(Words) == sizeof(Accumulator));  // NVRTC 12.4's bit cast needs it complete.

  static FUSEJIT_DEVICE Words* places(int turn) {
    __shared__ Words words[2][count];
    return words[turn & 1];
  }

  static FUSEJIT_DEVICE Accumulator result(int turn, int warp) {
    return __builtin_bit_cast(Accumulator, places(turn)[warp]);
  }

  static FUSEJIT_DEVICE void post(int stage, int turn, const Accumulator& own) {
    const unsigned lane = threadIdx.x % warp_size;
    const auto words = __builtin_bit_cast(Words, own);
    Words& place = places(turn)[blockIdx.x % Spec::cluster * block_warps + threadIdx.x / warp_size];
    if constexpr (Spec::cluster == 1) {
      if (lane == 0) place = words;
    } else if (lane < Spec::cluster) {
#pragma unroll
      for (int i = 0; i < sizeof words / 4; ++i)
        mailbox<Spec>(stage, turn).send(&place.at[i], lane, words.at[i]);
    }
  }

  static FUSEJIT_DEVICE void collect(int turn, Accumulator& total) {
    constexpr int lanes = count > 16 ? 32 : count > 8 ? 16 : count > 4 ? 8 : count > 2 ? 4 : 2;
    const int lane = threadIdx.x % lanes;
    total = lane < count ? result(turn, lane) : Accumulator();
#pragma unroll
    for (int i = lanes; i < count; i += lanes) {
      if (i + lane < count) total.merge(result(turn, i + lane));
    }
    total.template merge_lanes<lanes>();
  }
};

template <class Spec, int stage, int id, class Accumulator, class... Others>
FUSEJIT_DEVICE void exchange(int turn, Accumulator& first, Others&... others) {
  WarpResults<Spec, id, Accumulator>::post(stage, turn, first);
  if constexpr (sizeof...(Others) > 0) {
    exchange<Spec, stage, id + 1>(turn, others...);
  } else if constexpr (Spec::cluster == 1) {
    __syncthreads();
  } else {
    mailbox<Spec>(stage, turn).wait(turn >> 1);
  }
  WarpResults<Spec, id, Accumulator>::collect(turn, first);
}

// Gives every thread of a row the whole row's results, with one barrier for all of them. Even and
// odd turns of a loop use separate memory, so that a turn needs no second barrier.
template <class Spec, int stage, class... Accumulators>
FUSEJIT_DEVICE void reduce_row(int turn, Accumulators&... all) {
  constexpr int warps = Spec::row_threads * Spec::cluster / warp_size;
  (all.template merge_lanes<(warps > 0 ? warp_size : Spec::row_threads)>(), ...);
  if constexpr (Spec::cluster > 1) {
    if (threadIdx.x == 0) mailbox<Spec>(stage, turn).expect(warps * (sizeof all + ...));
  }
  if constexpr (warps > 1) exchange<Spec, stage, stage << 12>(turn, all...);
}

}  // namespace fusejit
