// The causal convolution of a few new samples, whose history is in a state that it updates.
//
// A thread takes one channel of one row, and slides a window of samples over it in registers. A
// Spec::plain call has one sample, no ring, and a state and taps that load whole if their sizes
// allow.
#include "templates/conv/conv_args.h"
#include "templates/core/activations.cuh"
#include "templates/core/view.cuh"

namespace fusejit {

template <class Spec, int N>
FUSEJIT_DEVICE constexpr bool is_whole() {
  return Spec::plain && (N & (N - 1)) == 0;
}

template <class Spec, int N, class T>
FUSEJIT_DEVICE Pack<T, N> load_line(const T* source, int64 stride) {
  Pack<T, N> pack;
  is_whole<Spec, N>() ? pack.load(source) : pack.load(source, stride);
  return pack;
}

template <class Spec, class T = typename Spec::dtype, class W = typename Spec::weight_dtype,
          class F = typename Spec::activation>
__global__ void __launch_bounds__(Spec::most_threads)
    causal_conv1d_update(const __grid_constant__ ConvUpdateArgs args) {
  constexpr int size = Spec::state_length, history = Spec::width - 1;
  constexpr int held = size < 8 ? size : 8;  // The window is the newest part of the state.

  const int row = blockIdx.x / args.channel_blocks;
  const int channel = blockIdx.x % args.channel_blocks * blockDim.x + threadIdx.x;
  const T* x = address<T>(args.x, row, channel);
  T* out = address<T>(args.out, row, channel);
  const int64 x_step = args.x.stride[2], out_step = args.out.stride[2];
  const int64 state_step = Spec::plain ? 1 : args.state.stride[2];
  const int64 tap_step = Spec::plain ? 1 : args.weight.stride[1];
  const int length = Spec::plain ? 1 : args.length;
  wait_for_previous_kernel();
  release_next_kernel();
  if (channel >= args.channels) return;

  const bool is_ring = !Spec::plain && args.cache_seqlens.data != nullptr;
  const int seen = is_ring ? *address<int>(args.cache_seqlens, row) : 0;
  const int slot = slot_of(args.state_indices, row, args.slots);
  Pack<T, 1> sample = load_one(x);
  Pack<W, 1> bias;
  if (args.bias.data != nullptr) bias.load(address<W>(args.bias, channel));
  const auto taps = load_line<Spec, Spec::width>(address<W>(args.weight, channel), tap_step);
  if (slot < 0) {
#pragma unroll 1
    for (int step = 0; step < length; ++step) store_one(out + step * out_step, 0.0f);
    return;
  }

  T* state = address<T>(args.state, slot, channel);
  T* newest = state + (size - held) * state_step;
  int head = (seen % size + size) % size;
  Pack<T, held> window;
  if (is_ring) {
    window = Pack<T, held>::from([&](int i) {
      return i < held - history ? 0.0f
                                : load_one(state + (head + size - held + i) % size * state_step)[0];
    });
  } else {
    window = load_line<Spec, held>(newest, state_step);
#pragma unroll 1
    for (int i = 0; i < size - held; ++i) {
      const int from = i + length;
      state[i * state_step] = from < size ? state[from * state_step] : x[(from - size) * x_step];
    }
  }

#pragma unroll 1
  for (int step = 0; step < length; ++step) {
    const Pack<T, 1> now = sample;
    if (step + 1 < length) sample = load_one(x + (step + 1) * x_step);
    float sum = bias[0];
#pragma unroll
    for (int k = 0; k < Spec::width; ++k)
      sum = fmaf(taps[k], k < history ? window[held - history + k] : now[0], sum);
    store_one(out + step * out_step, F::template value<T>(sum));
    window = Pack<T, held>::from([&](int i) { return i + 1 < held ? window[i + 1] : now[0]; });
    if (is_ring) now.store(state + head * state_step);
    head = head + 1 == size ? 0 : head + 1;
  }
  if (!is_ring) is_whole<Spec, held>() ? window.store(newest) : window.store(newest, state_step);
}

}  // namespace fusejit
