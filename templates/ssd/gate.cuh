// Takes the gate out of the backward pass: it gives dz, and the gradient of the output before the
// gate. A thread takes 16 bytes of a head.
#include "templates/chunks/steps.cuh"
#include "templates/ssd/ssd_args.h"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
__global__ void __launch_bounds__(Spec::threads)
    ssd_gate(const __grid_constant__ SsdGateArgs args) {
  constexpr int count = max_access_bytes / sizeof(T),
                head_packets = (Spec::head_size + count - 1) / count;
  using Packet = Pack<T, count>;
  const int64 packet = int64{blockIdx.x} * Spec::threads + threadIdx.x, row = packet / head_packets;
  const auto token = static_cast<unsigned>(row / args.heads);
  const int head = args.first_head + (row - int64{token} * args.heads);
  const int channel = packet % head_packets * count;
  const auto own = [&](const RowsView& view) {
    return address<T>(view, token / args.length, token % args.length, head, channel);
  };
  const auto load = [&](const RowsView& view) {
    Packet values;
    view.is_aligned ? values.load(own(view))
                    : values.load(own(view), view.stride[3], 0, Spec::head_size - channel);
    return values;
  };
  const auto store = [&](const RowsView& view, const Packet& values) {
    view.is_aligned ? values.store(own(view))
                    : values.store(own(view), view.stride[3], 0, Spec::head_size - channel);
  };
  wait_for_previous_kernel();
  release_next_kernel();
  if (packet >= args.packets) return;

  const Packet dy = load(args.dy), z = load(args.z), y = load(args.dz);
  // Outside the sequences y is 0, and the others may hold anything.
  store(args.dz, Packet::from([&](int i) {
          return y[i] == 0.0f ? 0.0f : dy[i] * y[i] * silu::slope<T>(z[i]);
        }));
  store(args.gated_dy, Packet::from([&](int i) { return dy[i] * silu::value<T>(z[i]); }));
}

}  // namespace fusejit
