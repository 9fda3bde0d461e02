/// The host's side of templates/core/partial_sums.cuh.
#pragma once

#include "ops/core/launcher.hpp"
#include "ops/core/view.hpp"
#include "templates/core/partial_sums.h"

namespace fusejit {

/// Gathers the sums of one launch.
class PartialSummer {
 public:
  static constexpr int threads = 256;

  /// It is the same for all, but is listed and recorded under the op that uses it.
  static inline const OpKernel kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
    return spec.program("core/partial_sums", "add_partial_sums", {{"threads", threads}});
  }};

  struct Partials {
    const float* data;
    std::int64_t count, spacing;
    std::int64_t pitch = 0;  ///< Of their rows, if those are padded.
  };

  /// `out` is indexed by the four `sizes`, as the partials are. Nothing is added if it is absent.
  void add(const View& out, const std::array<std::int64_t, 4>& sizes, const Partials& its) {
    if (out.data == nullptr) return;
    PartialSums::Sum& sum = all_.sums[count_++];
    sum = {out, its.data, its.count, its.spacing, std::max(its.pitch, sizes[3]), 1, {}, 0};
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      sum.size[dim] = static_cast<unsigned>(sizes[dim]);
      sum.elements *= sizes[dim];
    }
    blocks_ += divide_up(sum.elements, threads);
    sum.end_block = static_cast<unsigned>(blocks_);
  }

  void launch(const Launcher& launcher) const {
    if (blocks_ > 0) launcher.launch(kernel, 0, {blocks_, threads}, all_);
  }

 private:
  PartialSums all_{};
  std::size_t count_ = 0;
  std::int64_t blocks_ = 0;
};

/// A [channels, n] or [batch, channels, n] tensor, indexed as [1, batch, n, channels].
inline View with_channels_last(View view, bool has_batch = false) {
  const auto* strides = view.stride + (has_batch ? 1 : 0);
  return {view.data, {0, has_batch ? view.stride[0] : 0, strides[1], strides[0]}, view.type};
}

}  // namespace fusejit
