// What the causal convolution and its gradients share.
//
// A thread works in registers on a patch: Spec::channels channels by a run of Spec::steps steps,
// with the steps on either side that the filter reaches. Neighbours load those too, and the L1
// serves them. Lanes lie along whichever axis is contiguous:
//
//   Spec::along_time   lanes take consecutive runs of one channel, and warps take channels;
//   otherwise          lanes take consecutive channels, and warps take runs.
#pragma once

#include "templates/conv/conv_args.h"
#include "templates/core/activations.cuh"
#include "templates/core/view.cuh"

namespace fusejit {

// A thread's first channel, and its runs: begin, begin + step, ... below end.
template <class Spec>
struct Worker {
  FUSEJIT_CONSTANT unsigned step = Spec::along_time ? warp_size : Spec::warps;

  FUSEJIT_DEVICE explicit Worker(const ConvArgs& args)
      : split(blockIdx.x / args.channel_blocks),
        begin(split * args.block_runs + (Spec::along_time ? threadIdx.x : threadIdx.y)),
        end(min(args.runs, (split + 1) * args.block_runs)) {
    const int block = blockIdx.x % args.channel_blocks;
    channel = Spec::along_time ? block * Spec::warps + threadIdx.y
                               : (block * warp_size + threadIdx.x) * Spec::channels;
  }

  unsigned split, begin, end;
  int channel;
};

template <class Spec, class T = typename Spec::dtype>
struct Run {
  Run() = default;
  FUSEJIT_DEVICE Run(const ConvArgs& args, int channel, unsigned index)
      : batch(index / args.row_runs), channel(channel), leads(index % args.row_runs == 0) {
    first = int(index % args.row_runs) * Spec::steps - args.lead;
    // A row of the output that starts off its alignment starts its runs that much earlier.
    if (Spec::along_time && args.out.stride[2] == 1) {
      const auto row = reinterpret_cast<unsigned long long>(address<T>(args.out, batch, channel));
      first -= row % max_access_bytes / sizeof(T);
    }
  }

  int batch, channel;
  bool leads;  // It is the first of its row.
  int first;   // Its first step.
};

// A tensor's values on a run, and on `before` and `after` more steps. Those it lacks are zero.
template <class Spec, class T, int before = 0, int after = 0, int channels = Spec::channels>
class Patch {
 public:
  template <class ValueAt>
  static FUSEJIT_DEVICE Patch from(ValueAt value_at) {
    Patch patch;
#pragma unroll
    for (int p = 0; p < count; ++p) {
      patch.packs_[p] = Values::from(
          [&](int i) { return Spec::along_time ? value_at(0, p * span + i) : value_at(i, p); });
    }
    return patch;
  }

  // Step 0 is the run's first.
  FUSEJIT_DEVICE float operator()(int channel, int step) const {
    return packs_[(step + lead) / span][Spec::along_time ? (step + lead) % span : channel];
  }

  // From a tensor that is [batch, channels, length]: those packs that take one access each.
  FUSEJIT_DEVICE void load_whole_packs(const View& view, const Run<Spec>& run, int length) {
    if (!has_packs(view, run)) return;
    for_each_pack<true>(view, run, 0, length, [&](int p, T* at, int begin, int end) {
      if (begin <= 0 && end >= span) packs_[p].load(at);
    });
  }

  // The others. This waits for memory, so it is best called once all whole packs are on their way.
  FUSEJIT_DEVICE void load_the_rest(const View& view, const Run<Spec>& run, int length) {
    if (!Spec::along_time) return;
    const bool is_packed = has_packs(view, run);
    const int start = run.first - lead;
    if (is_packed && (start >= 0 || start % span == 0) && start + count * span <= length) return;
    for_each_pack(view, run, 0, length, [&](int p, T* at, int begin, int end) {
      if (begin < span && end > 0 && !(is_packed && begin <= 0 && end >= span))
        packs_[p].load(at, view.stride[2], begin, end);
    });
  }

  FUSEJIT_DEVICE void store(const View& view, const Run<Spec>& run, int length) const {
    // Runs are placed so that the output's packs are aligned.
    const bool is_packed = !Spec::along_time || view.stride[2] == 1;
    for_each_pack(view, run, 0, length, [&](int p, T* at, int begin, int end) {
      if (is_packed && begin <= 0 && end >= span) {
        packs_[p].store(at);
      } else if (Spec::along_time) {
        packs_[p].store(at, view.stride[2], begin, end);
      }
    });
  }

  // From a tensor of states, which are the steps just before step 0.
  FUSEJIT_DEVICE void load_states(const View& view, const Run<Spec>& run) {
    if (view.data == nullptr || run.first >= before) return;
    for_each_pack(view, run, 1 - Spec::width, 0, [&](int p, T* at, int begin, int end) {
      if (Spec::along_time) packs_[p].load(at, view.stride[2], begin, end);
      // Across channels, only the backward pass has runs that begin before step 0.
      if (!Spec::along_time && (Spec::backward || p < lead) && begin <= 0 && end > 0)
        packs_[p].load(at, view.stride[1]);
    });
  }

  FUSEJIT_DEVICE void store_states(const View& view, const Run<Spec>& run) const {
    if (view.data == nullptr || run.first >= 0) return;
    for_each_pack(view, run, 1 - Spec::width, 0, [&](int p, T* at, int begin, int end) {
      if (Spec::along_time) packs_[p].store(at, view.stride[2], begin, end);
      if (!Spec::along_time && begin <= 0 && end > 0) packs_[p].store(at, view.stride[1]);
    });
  }

 private:
  FUSEJIT_CONSTANT int span = Spec::along_time ? 8 : 1;  // The steps in a pack.
  FUSEJIT_CONSTANT int lead = (before + span - 1) / span * span;
  FUSEJIT_CONSTANT int count = (lead + Spec::steps + after + span - 1) / span;
  using Values = Pack<T, span * channels>;

  // The tensor has the steps [first, last). Each visit gets those as [begin, end) within the pack.
  template <bool is_packed = false, class Visit>
  static FUSEJIT_DEVICE void for_each_pack(const View& view, const Run<Spec>& run, int first,
                                           int last, Visit visit) {
    const int start = run.first - lead;
    const int64 stride = Spec::along_time && is_packed ? 1 : view.stride[2];
    T* at = address<T>(view, run.batch, run.channel) + (start - first) * stride;
#pragma unroll
    for (int p = 0; p < count; ++p, at += span * stride)
      visit(p, at, first - start - p * span, last - start - p * span);
  }

  // The host has checked the alignment of packs of channels.
  static FUSEJIT_DEVICE bool has_packs(const View& view, const Run<Spec>& run) {
    return !Spec::along_time ||
           (view.stride[2] == 1 &&
            Values::is_aligned(address<T>(view, run.batch, run.channel) + run.first));
  }

  Values packs_[count];
};

// x around a run, and which of its steps belong together.
template <class Spec, int after, class T = typename Spec::dtype>
class Signal {
 public:
  FUSEJIT_DEVICE void load_whole_packs(const ConvArgs& args, const Run<Spec>& run) {
    x_.load_whole_packs(args.x, run, args.length);
    if constexpr (Spec::seq_idx) ids_.load_whole_packs(args.seq_idx, run, args.length);
  }

  FUSEJIT_DEVICE void load_the_rest(const ConvArgs& args, const Run<Spec>& run) {
    x_.load_the_rest(args.x, run, args.length);
    if constexpr (Spec::seq_idx) ids_.load_the_rest(args.seq_idx, run, args.length);
    if constexpr (!Spec::seq_idx) x_.load_states(args.initial_states, run);
  }

  // Whether the output at `step` takes in the sample at `source`.
  FUSEJIT_DEVICE bool reaches(int source, int step) const {
    return !Spec::seq_idx || (id(step) >= 0 && id(source) == id(step));
  }

  // What the output at `step` multiplies by a tap.
  FUSEJIT_DEVICE float under_tap(int channel, int step, int tap) const {
    const int source = step - history + tap;
    return reaches(source, step) ? x_(channel, source) : 0.0f;
  }

 private:
  FUSEJIT_CONSTANT int history = Spec::width - 1;

  FUSEJIT_DEVICE int id(int step) const { return __float_as_int(ids_(0, step)); }

  Patch<Spec, T, history, after> x_;
  Patch<Spec, fp32, history, after, 1> ids_;
};

template <class Spec, class W = typename Spec::weight_dtype>
class Filter {
 public:
  FUSEJIT_DEVICE Filter(const ConvArgs& args, int channel) {
#pragma unroll
    for (int c = 0; c < Spec::channels; ++c) {
#pragma unroll
      for (int k = 0; k < Spec::width; ++k)
        taps_[c][k].load(address<W>(args.weight, channel + c, k));
      if (args.bias.data != nullptr) bias_[c].load(address<W>(args.bias, channel + c));
    }
  }

  FUSEJIT_DEVICE float tap(int channel, int k) const { return taps_[channel][k][0]; }

  // The output before its activation.
  template <class Signal>
  FUSEJIT_DEVICE float apply(const Signal& x, int channel, int step) const {
    float sum = bias_[channel][0];
#pragma unroll
    for (int k = 0; k < Spec::width; ++k)
      sum = fmaf(tap(channel, k), x.under_tap(channel, step, k), sum);
    return sum;
  }

 private:
  Pack<W, 1> taps_[Spec::channels][Spec::width], bias_[Spec::channels];
};

}  // namespace fusejit
