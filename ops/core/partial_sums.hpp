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

  /// For [batch, channels, n], [channels, n] or [channels], whose partials have the channels last.
  void add_by_channel(const Operand& out, const Partials& its) {
    if (out.empty()) return;
    const Dims& shape = out.shape();
    const bool has_batch = shape.size() == 3;
    const auto [data, stride, type] = has_batch ? view_of(out) : with_dimension(view_of(out), 0);
    const std::int64_t batch = has_batch ? shape[0] : 1, channels = shape[has_batch ? 1 : 0];
    const std::int64_t n = shape.size() > 1 ? shape.back() : 1;
    add({data, {0, stride[0], stride[2], stride[1]}, type}, {1, batch, n, channels}, its);
  }

  void launch(const Launcher& launcher) const {
    if (blocks_ > 0) launcher.launch(kernel, 0, {blocks_, threads}, all_);
  }

 private:
  PartialSums all_{};
  std::size_t count_ = 0;
  std::int64_t blocks_ = 0;
};

}  // namespace fusejit
