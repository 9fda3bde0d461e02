/// A call's tensors as generated kernels are given them.
#pragma once

#include <cstring>

#include "ops/fused/call_rows.hpp"
#include "templates/fused/arguments.h"

namespace fusejit {

/// Hands out a workspace from its start.
struct Room {
  std::size_t take(std::int64_t bytes) {
    return std::exchange(used, used + divide_up(bytes, 16) * 16);
  }

  std::size_t used = 0;
};

inline std::int64_t stored_bytes(const fusion::Node& node, const CallRows& rows) {
  return rows.count * node.width << size_shift(node.dtype);
}

/// By slot: the caller's, and then those at the start of the workspace.
struct CallTensors {
  using Slot = fusion::Slot;

  FusedTensor describe(Slot slot) const {
    if (slot >= rows.tensors()) {
      Room before;
      for (Slot each = rows.tensors(); each < slot; ++each)
        before.take(stored_bytes(stored(each), rows));
      return {at(before.used), 1, 0, 0, 0, nullptr};
    }
    const Operand& its = rows.tensor(slot);
    FusedTensor tensor{const_cast<void*>(its.data()), its.last_stride(), 0, 0, 0, nullptr};
    if (scheduled.row_rank(slot) == 2) {
      tensor.table_rows = its.shape()[its.shape().size() - 2];
      tensor.table_stride = its.stride(its.shape().size() - 2);
    }
    return tensor;
  }

  std::int64_t stride(Slot slot, std::size_t dim) const {
    if (slot < rows.tensors()) return rows.stride(slot, dim);
    std::int64_t inner = stored(slot).width;
    while (dim-- > 0) inner *= rows.sizes[dim];
    return inner;
  }

  bool is_aligned(const fusion::Body::Tensor& tensor) const {
    return tensor.slot >= rows.tensors() ||
           rows.tensor(tensor.slot).has_aligned_rows(tensor.alignment);
  }

  const fusion::Node& stored(Slot slot) const { return *schedule.stored[slot - rows.tensors()]; }
  void* at(std::size_t offset) const { return static_cast<std::byte*>(call.workspace()) + offset; }

  const ScheduledGraph& scheduled;
  const fusion::Schedule& schedule;
  const Call& call;
  const CallRows& rows;
};

/// Writes a FusedArguments, whose size depends on the kernel.
class ArgumentWriter {
  static constexpr std::size_t tensor_words = sizeof(FusedTensor) / sizeof(Word),
                               walk_words = sizeof(FusedWalk) / sizeof(Word);

 public:
  static constexpr std::size_t most_words =
      Signature::capacity * (tensor_words + 1) + RowMapWriter::words(Signature::capacity);

  ArgumentWriter(Word* start, const CallTensors& tensors, const fusion::Body& body)
      : tensors_(tensors),
        body_(body),
        start_(start),
        walk_(start + body.tensors.size() * tensor_words),
        map_(walk_ + walk_words + numbers() / 2 + 1),
        map(map_, body.tensors.size()) {
    std::array<float, 18> values{};
    for (std::size_t i = 0; i < numbers(); ++i) values[i] = tensors.call.real_option(i);
    std::memcpy(walk_ + walk_words, &values, (numbers() / 2 + 1) * sizeof(Word));
  }

  void set(std::size_t i, const FusedTensor& tensor) const {
    std::memcpy(start_ + i * tensor_words, &tensor, sizeof tensor);
  }
  void set(const FusedWalk& walk) const { std::memcpy(walk_, &walk, sizeof walk); }

  void add_axes(Set dims) {
    const Dims& sizes = tensors_.rows.sizes;
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      if ((dims & set_of(dim)) != 0)
        map.add(sizes[dim],
                [&](std::size_t i) { return tensors_.stride(body_.tensors[i].slot, dim); });
    }
  }

  Word* end() const { return map_ + RowMapWriter::words(body_.tensors.size()); }

 private:
  std::size_t numbers() const { return tensors_.scheduled.graph.number_places.size(); }

  const CallTensors& tensors_;
  const fusion::Body& body_;
  Word *start_, *walk_, *map_;

 public:
  RowMapWriter map;
};

inline Argument as_argument(const Word* begin, const Word* end) {
  return {begin, static_cast<std::size_t>(end - begin) * sizeof(Word)};
}

}  // namespace fusejit
