// The norms of q and k, where the other kernels cannot see to them.
//
// They put a norm into the weights that they round, which fp16 has no range for. So for fp16 the
// vectors are normalised beforehand. And no block of gradients.cuh has all of a vector of several
// parts. A warp takes one vector of q or of k.
#include "templates/delta/delta.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
class WarpVector {
 public:
  FUSEJIT_CONSTANT int count = (Spec::state_size + warp_size - 1) / warp_size;
  using Values = Pack<T, count>;

  FUSEJIT_DEVICE explicit WarpVector(const DeltaNormArgs& args) : args_(args) {}

  FUSEJIT_DEVICE bool exists() const { return index_ < args_.vectors; }

  FUSEJIT_DEVICE Values read(const View& view) const {
    Values values;
    values.load(own(view), warp_size * view.stride[3], 0, real_);
    return values;
  }

  template <class ValueAt>
  FUSEJIT_DEVICE void write(const View& view, ValueAt value_at) const {
    Values::from(value_at).store(own(view), warp_size * view.stride[3], 0, real_);
  }

  static FUSEJIT_DEVICE float dot(const Values& a, const Values& b) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < count; ++i) sum += a[i] * b[i];
    return warp_sum<warp_size>(sum);
  }

 private:
  FUSEJIT_DEVICE T* own(const View& view) const {
    const auto token = static_cast<unsigned>(index_ / args_.key_heads);
    return address<T>(view, token / args_.length, token % args_.length,
                      index_ - int64{token} * args_.key_heads, lane_);
  }

  const DeltaNormArgs& args_;
  const int64 index_ = int64{blockIdx.x} * (Spec::threads / warp_size) + threadIdx.x / warp_size;
  const int lane_ = threadIdx.x % warp_size,
            real_ = (Spec::state_size - lane_ + warp_size - 1) / warp_size;
};

template <class Spec>
__global__ void __launch_bounds__(Spec::threads)
    delta_norms(const __grid_constant__ DeltaNormArgs args) {
  const WarpVector<Spec> vector(args);
  wait_for_previous_kernel();
  release_next_kernel();
  if (!vector.exists()) return;
  const auto x = vector.read(args.given[blockIdx.y]);
  const float factor = norm_factor(vector.dot(x, x));
  vector.write(args.results[blockIdx.y], [&](int i) { return factor * x[i]; });
}

// Takes out of dq and dk what lies along q and k.
template <class Spec>
__global__ void __launch_bounds__(Spec::threads)
    delta_norm_gradients(const __grid_constant__ DeltaNormArgs args) {
  const WarpVector<Spec> vector(args);
  wait_for_previous_kernel();
  release_next_kernel();
  if (!vector.exists()) return;
  const auto x = vector.read(args.given[blockIdx.y]), dx = vector.read(args.results[blockIdx.y]);
  bool has_gradient = false;
#pragma unroll
  for (int i = 0; i < vector.count; ++i) has_gradient |= dx[i] != 0.0f;
  // Outside the sequences there is none, and x may hold anything.
  if (!__any_sync(0xffffffffU, has_gradient)) return;
  const float factor = norm_factor(vector.dot(x, x)), along = vector.dot(x, dx) * factor * factor;
  vector.write(args.results[blockIdx.y], [&](int i) {
    return (args.were_normalised ? factor : 1.0f) * (dx[i] - along * x[i]);
  });
}

}  // namespace fusejit
