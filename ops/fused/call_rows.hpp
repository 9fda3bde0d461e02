/// Where the rows of a generated kernel's call are.
#pragma once

#include "ops/fused/generated.hpp"

namespace fusejit {

using Word = long long;  // NOLINT(google-runtime-int): as in the kernels' structs.

/// Writes a RowMap of any number of tensors, from its innermost axis out.
class RowMapWriter {
 public:
  static constexpr std::size_t words(std::size_t tensors) {
    return 2 + (Dims::capacity - 1) * (2 + tensors);
  }

  RowMapWriter(Word* map, std::size_t tensors) : map_(map), axis_(map + 2), tensors_(tensors) {
    map_[0] = map_[1] = axis_[0] = 1;
    std::fill_n(axis_ + 2, tensors, 0);
  }

  template <class StrideOf>
  void add(std::int64_t size, StrideOf stride_of) {
    if (size == 1) return;
    std::array<Word, Signature::capacity> strides;
    bool continues = true;
    for (std::size_t i = 0; i < tensors_; ++i) {
      strides[i] = stride_of(i);
      continues &= strides[i] == axis_[0] * axis_[2 + i];
    }
    if (!continues && axis_[0] != 1) {
      axis_ += 2 + tensors_;
      axis_[0] = 1;
      ++map_[1];
    }
    if (axis_[0] == 1) std::copy_n(strides.begin(), tensors_, axis_ + 2);
    axis_[0] *= size;
    map_[0] *= size;
  }

  /// Makes the longest axis so far the outermost, and gives it: a size, a reciprocal and strides.
  const Word* turn_longest_outward() {
    for (Word* axis = map_ + 2; axis < axis_; axis += 2 + tensors_) {
      if (axis[0] > axis_[0]) std::swap_ranges(axis, axis + 2 + tensors_, axis_);
    }
    return axis_;
  }

  const Word* outermost() const { return axis_; }

  /// Gives the number of rows.
  std::int64_t finish() const {
    for (Word* axis = map_ + 2; map_[1] > 1 && axis <= axis_; axis += 2 + tensors_)
      axis[1] = static_cast<Word>(UINT64_MAX / std::max<std::uint64_t>(axis[0], 1));
    return map_[0];
  }

 private:
  Word *map_, *axis_;
  std::size_t tensors_;
};

/// A call's tensors by their slots, and its leading dimensions, counted from the innermost.
class CallRows {
 public:
  using Slot = fusion::Slot;

  CallRows(const ScheduledGraph& scheduled, const Call& call) : scheduled_(scheduled), call_(call) {
    for (Slot slot = 0; slot < tensors(); ++slot) {
      if (tensor(slot).shape().size() < scheduled.row_rank(slot)) reject_shape(slot);
      while (sizes.size() < rank(slot)) sizes.push_back(1);
      for (std::size_t dim = 0; dim < rank(slot); ++dim) {
        if (sizes[dim] == 1) sizes[dim] = size(slot, dim);
        if (size(slot, dim) != 1 && size(slot, dim) != sizes[dim]) reject_shape(slot);
      }
    }
    for (const std::int64_t size : sizes) {
      if (size < 0 || __builtin_mul_overflow(count, size, &count) || count >> 48 != 0)
        reject_shape(0);
    }
    if (scheduled.has_products && count > fusion::max_product_rows) reject_rows();
    for (Slot slot = tensors(); slot-- > std::ssize(scheduled.graph.inputs);) {
      const bool has_all_rows = output(slot).role <= fusion::Output::Role::saved;
      for (std::size_t dim = 0; has_all_rows && dim < sizes.size(); ++dim) {
        if (size(slot, dim) != sizes[dim]) reject_shape(slot);
      }
    }
  }

  Slot tensors() const { return static_cast<Slot>(scheduled_.places.size()); }
  const Operand& tensor(Slot slot) const { return call_.tensor(scheduled_.places[slot]); }
  const fusion::Output& output(Slot slot) const {
    return scheduled_.graph.outputs[slot - scheduled_.graph.inputs.size()];
  }

  std::int64_t size(Slot slot, std::size_t dim) const {
    return dim < rank(slot) ? tensor(slot).shape()[rank(slot) - 1 - dim] : 1;
  }
  std::int64_t stride(Slot slot, std::size_t dim) const {
    return dim < rank(slot) ? tensor(slot).stride(rank(slot) - 1 - dim) : 0;
  }

  Dims sizes;
  std::int64_t count = 1;

 private:
  std::size_t rank(Slot slot) const {
    return tensor(slot).shape().size() - scheduled_.row_rank(slot);
  }

  [[noreturn]] void reject_rows() const {
    reject(
        "{}: a fused product takes at most {} rows, not {}; for more, call linear between two "
        "functions",
        call_.op().name, fusion::max_product_rows, count);
  }

  [[noreturn]] void reject_shape(Slot slot) const {
    Dims outer_first;
    for (std::size_t dim = sizes.size(); dim-- > 0;) outer_first.push_back(sizes[dim]);
    reject("{}: {} has shape {}, which does not fit the others' leading dimensions, {}",
           call_.op().name, call_.op().signature.tensors[scheduled_.places[slot]].name,
           to_text(tensor(slot).shape()), to_text(outer_first));
  }

  const ScheduledGraph& scheduled_;
  const Call& call_;
};

}  // namespace fusejit
