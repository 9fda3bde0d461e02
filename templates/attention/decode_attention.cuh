// softmax(scale q K^T + bias) V, for a few queries and many keys.
//
// A block has one head of keys and up to Spec::queries of the queries that share it, so grouped
// heads read their keys once. Spec::lanes threads make a team, which takes Spec::depth keys at a
// time, and a thread has eight columns of each. The limit is memory's latency, so keys that the
// mask hides are not read, and the rest are shared out among several blocks (blockIdx.y), in turns.
#include "templates/attention/attention.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
class Attender {
 public:
  FUSEJIT_DEVICE explicit Attender(const AttentionArgs& args)
      : args_(args),
        first_(blockIdx.x % args.group_blocks * Spec::queries),
        key_head_(blockIdx.x / args.group_blocks % args.key_heads),
        batch_(blockIdx.x / args.group_blocks / args.key_heads) {}

  static FUSEJIT_DEVICE int first_key() { return blockIdx.y * turn_keys + team(); }

  // Brings a turn into the L2. Any later write reaches that too, so this need not wait for the
  // previous kernel.
  FUSEJIT_DEVICE void prefetch(int first) const {
#pragma unroll
    for (int d = 0; d < Spec::depth; ++d) {
      const int key = first + d * teams;
      if (key >= args_.length || column() >= Spec::head_size) continue;
      asm volatile("prefetch.global.L2 [%0];" : : "l"(line(args_.k, key)));
      asm volatile("prefetch.global.L2 [%0];" : : "l"(line(args_.v, key)));
    }
  }

  FUSEJIT_DEVICE void attend() {
    const int stride = args_.splits * turn_keys;
    Biases next = biases_from(first_key());
#pragma unroll
    for (int i = 0; i < Spec::queries; ++i) {
      const Query its = query(i);
      q_[i] = load(address<T>(args_.q, batch_, its.head, its.token, column()), args_.q);
    }
    // The teams of a warp shuffle together, so they take as many turns.
#pragma unroll 1
    for (int key = first_key(); key - team() < args_.length; key += stride) {
      const Biases biases = next;
      next = biases_from(key + stride);
      if (!biases.shows_any()) continue;
      prefetch(key + stride);
      take(key, biases);
    }
  }

  FUSEJIT_DEVICE void finish() const {
    __shared__ float sums[teams][Spec::queries][8 * Spec::lanes], sizes[teams][Spec::queries][2];
#pragma unroll
    for (int i = 0; i < Spec::queries; ++i) {
#pragma unroll
      for (int c = 0; c < 8; ++c) sums[team()][i][column() + c] = states_[i].sums[c];
      if (column() > 0) continue;
      sizes[team()][i][0] = states_[i].maximum;
      sizes[team()][i][1] = states_[i].total;
    }
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < Spec::queries * Spec::head_size; at += Spec::threads) {
      const int i = at / Spec::head_size, c = at % Spec::head_size;
      if (first_ + i >= args_.group_queries) break;
      PartialAverage all;
#pragma unroll 8
      for (int t = 0; t < teams; ++t) all.maximum = fmaxf(all.maximum, sizes[t][i][0]);
#pragma unroll 8
      for (int t = 0; t < teams; ++t) {
        const float weight = weight_of(sizes[t][i][0], all.maximum);
        all.total += weight * sizes[t][i][1];
        all.sum += weight * sums[t][i][c];
      }
      write(query(i), c, all);
    }
  }

 private:
  using Columns = Pack<T, 8>;
  FUSEJIT_CONSTANT int teams = Spec::threads / Spec::lanes, turn_keys = teams * Spec::depth;

  struct Query {
    unsigned head, token;
  };

  struct State {
    float maximum = no_score, total = 0.0f, sums[8] = {};
  };

  // Of each pair of a query and a key in one turn. A team's threads share them out.
  struct Biases {
    FUSEJIT_CONSTANT int pairs = Spec::queries * Spec::depth;
    FUSEJIT_CONSTANT int count = (pairs + Spec::lanes - 1) / Spec::lanes;

    FUSEJIT_DEVICE float operator()(int i, int d) const {
      const int pair = i * Spec::depth + d;
      return __shfl_sync(0xffffffffU, own[pair / Spec::lanes], pair % Spec::lanes, Spec::lanes);
    }

    // To any team of the warp.
    FUSEJIT_DEVICE bool shows_any() const {
      bool shows = false;
#pragma unroll
      for (const float bias : own) shows |= bias != no_score;
      return __any_sync(0xffffffffU, shows);
    }

    float own[count];
  };

  static FUSEJIT_DEVICE int team() { return threadIdx.x / Spec::lanes; }
  static FUSEJIT_DEVICE int column() { return threadIdx.x % Spec::lanes * 8; }

  // Those past the end repeat the last one.
  FUSEJIT_DEVICE Query query(int i) const {
    const unsigned own = min(first_ + i, args_.group_queries - 1);
    return {key_head_ * args_.group + own / args_.queries, own % args_.queries};
  }

  FUSEJIT_DEVICE const T* line(const View& view, int key) const {
    return address<T>(view, batch_, key_head_, key, column());
  }

  static FUSEJIT_DEVICE Columns load(const T* first, const View& view) {
    Columns columns;
    if constexpr (!Spec::aligned) {
      columns.load(first, view.stride[3], 0, Spec::head_size - column());
    } else if (column() < Spec::head_size) {
      columns.load(first);
    }
    return columns;
  }

  FUSEJIT_DEVICE float bias_of(Query its, int key) const {
    if (key >= args_.length) return no_score;
    const View &mask = args_.mask, &bias = args_.bias;
    const bool is_seen = !mask.data || *address<char>(mask, batch_, its.head, its.token, key) != 0;
    const float added =
        bias.data ? load_one(address<T>(bias, batch_, its.head, its.token, key))[0] : 0.0f;
    return is_seen ? added : no_score;
  }

  FUSEJIT_DEVICE Biases biases_from(int first) const {
    Biases biases;
#pragma unroll
    for (int j = 0; j < Biases::count; ++j) {
      const int pair = (threadIdx.x % Spec::lanes + j * Spec::lanes) % Biases::pairs;
      biases.own[j] = bias_of(query(pair / Spec::depth), first + pair % Spec::depth * teams);
    }
    return biases;
  }

  FUSEJIT_DEVICE void take(int first, const Biases& biases) {
    float scores[Spec::queries][Spec::depth];
#pragma unroll
    for (int i = 0; i < Spec::queries; ++i) {
#pragma unroll
      for (int d = 0; d < Spec::depth; ++d) scores[i][d] = biases(i, d);
    }
    Columns k[Spec::depth], v[Spec::depth];
#pragma unroll
    for (int d = 0; d < Spec::depth; ++d) {
      bool is_seen = false;
#pragma unroll
      for (int i = 0; i < Spec::queries; ++i) is_seen |= scores[i][d] != no_score;
      if (!is_seen) continue;
      k[d] = load(line(args_.k, first + d * teams), args_.k);
      v[d] = load(line(args_.v, first + d * teams), args_.v);
    }
#pragma unroll
    for (int i = 0; i < Spec::queries; ++i) {
#pragma unroll
      for (int d = 0; d < Spec::depth; ++d) {
        float dot = 0.0f;
#pragma unroll
        for (int c = 0; c < 8; ++c) dot = fmaf(q_[i][c], k[d][c], dot);
        scores[i][d] = fmaf(warp_sum<Spec::lanes>(dot), args_.scale, scores[i][d]);
      }
      add(states_[i], scores[i], v);
    }
  }

  static FUSEJIT_DEVICE void add(State& state, const float (&scores)[Spec::depth],
                                 const Columns (&v)[Spec::depth]) {
    const float before = state.maximum;
#pragma unroll
    for (const float score : scores) state.maximum = fmaxf(state.maximum, score);
    const float kept = weight_of(before, state.maximum);
    state.total *= kept;
#pragma unroll
    for (float& sum : state.sums) sum *= kept;
#pragma unroll
    for (int d = 0; d < Spec::depth; ++d) {
      const float weight = weight_of(scores[d], state.maximum);
      state.total += weight;
#pragma unroll
      for (int c = 0; c < 8; ++c) state.sums[c] = fmaf(weight, v[d][c], state.sums[c]);
    }
  }

  FUSEJIT_DEVICE void write(Query its, int c, const PartialAverage& all) const {
    if (args_.splits == 1)
      return store_one(address<T>(args_.out, batch_, its.head, its.token, c), all.value());
    const int64 index =
        (int64{batch_} * args_.heads.value + its.head) * args_.queries.value + its.token;
    float* partial = partial_result<Spec>(args_, index, blockIdx.y);
    partial[c] = all.sum;
    if (c > 0) return;
    partial[Spec::head_size] = all.maximum;
    partial[Spec::head_size + 1] = all.total;
  }

  const AttentionArgs& args_;
  int first_;  // Among the queries that share its keys.
  unsigned key_head_, batch_;
  Columns q_[Spec::queries];
  State states_[Spec::queries];
};

template <class Spec>
__global__ void __launch_bounds__(Spec::threads, Spec::resident_blocks)
    decode_attention(const __grid_constant__ AttentionArgs args) {
  Attender<Spec> attender(args);
  attender.prefetch(attender.first_key());
  release_next_kernel();
  wait_for_previous_kernel();
  attender.attend();
  attender.finish();
}

}  // namespace fusejit
