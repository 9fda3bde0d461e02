// The host's side of templates/fused: where a call's rows are, and the launches that cover them.
#include <cstring>

#include "ops/fused/fused_op.hpp"
#include "templates/fused/arguments.h"

namespace fusejit {
namespace {

using fusion::Body;
using fusion::Output;
using fusion::Slot;
using fusion::TiledBody;
using Word = long long;  // NOLINT(google-runtime-int): as in the kernels' structs.

/// More multiprocessors never need less room, so a workspace is sized for this many.
constexpr int most_multiprocessors = 256;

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

/// A call's leading dimensions, counted from the innermost.
class Rows {
 public:
  Rows(const FusedOp& fused, const Call& call) : fused_(fused), call_(call) {
    const auto tensors = static_cast<Slot>(call.op().signature.tensors.size());
    for (Slot slot = 0; slot < tensors; ++slot) {
      if (call.tensor(slot).shape().size() < fused.row_rank(slot)) reject_shape(slot);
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
    for (Slot slot = tensors; slot-- > std::ssize(fused.graph.inputs);) {
      const bool has_all_rows = output(slot).role <= Output::Role::saved;
      for (std::size_t dim = 0; has_all_rows && dim < sizes.size(); ++dim) {
        if (size(slot, dim) != sizes[dim]) reject_shape(slot);
      }
    }
  }

  const Output& output(Slot slot) const {
    return fused_.graph.outputs[slot - fused_.graph.inputs.size()];
  }

  std::int64_t size(Slot slot, std::size_t dim) const {
    return dim < rank(slot) ? call_.tensor(slot).shape()[rank(slot) - 1 - dim] : 1;
  }
  std::int64_t stride(Slot slot, std::size_t dim) const {
    return dim < rank(slot) ? call_.tensor(slot).stride(rank(slot) - 1 - dim) : 0;
  }

  Dims sizes;
  std::int64_t count = 1;

 private:
  std::size_t rank(Slot slot) const {
    return call_.tensor(slot).shape().size() - fused_.row_rank(slot);
  }

  [[noreturn]] void reject_shape(Slot slot) const {
    Dims outer_first;
    for (std::size_t dim = sizes.size(); dim-- > 0;) outer_first.push_back(sizes[dim]);
    reject("{}: {} has shape {}, which does not fit the others' leading dimensions, {}",
           call_.op().name, call_.op().signature.tensors[slot].name,
           to_text(call_.tensor(slot).shape()), to_text(outer_first));
  }

  const FusedOp& fused_;
  const Call& call_;
};

/// How a kernel's blocks share the sums over rows. It sums along the dimensions that none of its
/// sums has. Any that only some have are left to add_fused_sums.
struct Summing {
  Summing(const TiledBody& kernel, const Rows& rows, int multiprocessors) {
    const fusion::Tiling& tiling = kernel.tiling;
    if (!tiling.sums) return;
    Set in_all = ~Set{0};
    for (const Body::Sink& sink : kernel.body.sinks) {
      if (sink.kind != Body::Sink::Kind::sum_over_rows) continue;
      const Slot slot = kernel.body.tensors[sink.target].slot;
      Set own = 0;
      for (std::size_t dim = 0; dim < rows.sizes.size(); ++dim)
        own |= rows.size(slot, dim) != 1 ? set_of(dim) : 0;
      tensors |= set_of(sink.target);
      kept |= own;
      in_all &= own;
      is_direct &= rows.output(slot).parts == 1;
    }
    for (std::size_t dim = 0; dim < rows.sizes.size(); ++dim)
      ((kept & set_of(dim)) != 0 ? runs : walk.length) *= rows.sizes[dim];

    // The multiprocessors of a GPU do not all divide into large clusters.
    const std::int64_t room = std::min(multiprocessors, most_multiprocessors) *
                              tiling.resident_blocks * (tiling.cluster > 2 ? 7 : 8) / 8 /
                              tiling.cluster;
    const std::int64_t turns = divide_up(walk.length, tiling.block_rows);
    const std::int64_t pieces = std::max<std::int64_t>(runs, 1) * kernel.body.groups * tiling.tiles;
    // Two turns take less time than a second launch.
    walk.blocks = turns <= 2 ? 1 : std::clamp<std::int64_t>(room / pieces, 1, turns);
    is_direct &= walk.blocks == 1 && in_all == kept && rows.count > 0;
  }

  std::int64_t partial_bytes(const Output& output) const {
    return runs * walk.blocks * output.value->width * std::int64_t{sizeof(float)};
  }

  Set tensors = 0;  ///< The kernel's that are sums.
  Set kept = 0;     ///< Dimensions.
  Word runs = 1;
  FusedWalk walk{1, 1};
  bool is_direct = true;  ///< The kernel writes the sums themselves.
};

/// Hands out a workspace from its start.
struct Room {
  std::size_t take(std::int64_t bytes) {
    return std::exchange(used, used + divide_up(bytes, 16) * 16);
  }

  std::size_t used = 0;
};

std::int64_t stored_bytes(const fusion::Node& node, const Rows& rows) {
  return rows.count * node.width << size_shift(node.dtype);
}

class FusedCall {
 public:
  FusedCall(const FusedOp& fused, const Call& call, const Launcher& launcher)
      : fused_(fused),
        call_(call),
        launcher_(launcher),
        rows_(fused, call),
        plan_(fused.plan_for(launcher.device().arch)),
        first_stored_(static_cast<Slot>(call.op().signature.tensors.size())) {}

  void run() {
    for (const fusion::NodePtr& node : plan_.schedule.stored)
      room_.take(stored_bytes(*node, rows_));
    for (std::size_t i = 0; i < plan_.kernels.size(); ++i)
      launch(plan_.schedule.kernels[i], plan_.kernels[i]);
  }

 private:
  void launch(const TiledBody& kernel, const OpKernel& op_kernel) {
    const Summing summing(kernel, rows_, launcher_.device().multiprocessors);
    const auto& all = kernel.body.tensors;
    // A FusedArguments.
    constexpr std::size_t tensor_words = sizeof(FusedTensor) / sizeof(Word);
    std::array<Word,
               Signature::capacity*(tensor_words + 1) + RowMapWriter::words(Signature::capacity)>
        words;
    Word* end = words.data();
    const auto append = [&](const auto& value, std::size_t bytes) {
      std::memcpy(end, &value, bytes);
      const std::size_t count = bytes / sizeof(Word);
      end += count;
    };

    bool is_aligned = true;
    std::array<float*, Signature::capacity> partials;
    for (std::size_t i = 0; i < all.size(); ++i) {
      FusedTensor tensor = describe(all[i].slot);
      if ((summing.tensors & set_of(i)) != 0 && !summing.is_direct) {
        partials[i] = tensor.partials =
            static_cast<float*>(at(room_.take(summing.partial_bytes(rows_.output(all[i].slot)))));
      } else if (all[i].slot < first_stored_) {
        is_aligned &= call_.tensor(all[i].slot).has_aligned_rows(all[i].alignment);
      }
      append(tensor, sizeof tensor);
    }
    append(summing.walk, sizeof summing.walk);
    const std::size_t numbers = fused_.graph.number_places.size();
    std::array<float, 18> values{};
    for (std::size_t i = 0; i < numbers; ++i) values[i] = call_.real_option(i);
    append(values, (numbers / 2 + 1) * sizeof(Word));

    RowMapWriter map(end, all.size());
    for (const Set chosen : {~summing.kept, summing.kept}) {
      for (std::size_t dim = 0; dim < rows_.sizes.size(); ++dim) {
        if ((chosen & set_of(dim)) != 0)
          map.add(rows_.sizes[dim], [&](std::size_t i) { return stride(all[i].slot, dim); });
      }
    }
    end += RowMapWriter::words(all.size());

    const fusion::Tiling& tiling = kernel.tiling;
    const std::int64_t pieces = kernel.body.groups * tiling.tiles;
    const std::int64_t teams = summing.tensors != 0
                                   ? summing.runs * summing.walk.blocks * pieces
                                   : divide_up(rows_.count * pieces, tiling.block_rows);
    if (map.finish() > 0) {
      launcher_.launch_with(
          {&op_kernel, is_aligned},
          {teams * tiling.cluster, {tiling.row_threads, tiling.block_rows}, 0, tiling.cluster},
          Argument{words.data(), static_cast<std::size_t>(end - words.data()) * sizeof(Word)});
    }
    if (summing.tensors != 0 && !summing.is_direct) add_sums(kernel, summing, partials.data());
  }

  [[gnu::noinline]] void add_sums(const TiledBody& kernel, const Summing& summing,
                                  float* const* partials) const {
    for (Set left = summing.tensors; left != 0;) {
      FusedSums all;
      std::int64_t count = 0, terms = 1;
      for (; left != 0 && count < std::ssize(all.sums); left &= left - 1) {
        const int tensor = std::countr_zero(left);
        FusedSum& sum = all.sums[count++];
        describe_sum(sum, kernel.body.tensors[tensor].slot, summing);
        sum.partials = partials[tensor];
        terms = std::max<std::int64_t>(terms, sum.terms.rows);
      }
      const auto term_threads = static_cast<std::int64_t>(
          std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(divide_up(terms, 4), 32)));
      const std::int64_t columns = sums_threads / term_threads;
      std::int64_t blocks = 0;
      for (const FusedSum& sum : std::span(all.sums).first(count))
        blocks = std::max<std::int64_t>(blocks, sum.rows.rows * divide_up(sum.width, columns));
      launcher_.launch(fused_.sums_kernel, 0, {{blocks, count}, {columns, term_threads}}, all);
    }
  }

  void describe_sum(FusedSum& sum, Slot slot, const Summing& summing) const {
    const Output& output = rows_.output(slot);
    const FusedTensor tensor = describe(slot);
    sum.data = tensor.data;
    sum.stride = tensor.stride;
    sum.width = output.width();
    sum.type = static_cast<FusedSum::Type>(output.dtype);
    RowMapWriter own(&sum.rows.rows, 2), terms(&sum.terms.rows, 1);
    terms.add(rows_.count > 0 ? summing.walk.blocks * output.parts : 0,
              [&](auto) { return sum.width; });
    std::int64_t spacing = summing.walk.blocks * output.value->width;
    for (std::size_t dim = 0; dim < rows_.sizes.size(); ++dim) {
      if ((summing.kept & set_of(dim)) == 0) continue;
      (rows_.size(slot, dim) == 1 ? terms : own).add(rows_.sizes[dim], [&](std::size_t i) {
        return i == 0 && rows_.size(slot, dim) != 1 ? rows_.stride(slot, dim) : spacing;
      });
      spacing *= rows_.sizes[dim];
    }
    own.finish();
    terms.finish();
  }

  FusedTensor describe(Slot slot) const {
    if (slot >= first_stored_) {
      Room before;
      for (Slot each = first_stored_; each < slot; ++each)
        before.take(stored_bytes(stored(each), rows_));
      return {at(before.used), 1, 0, 0, nullptr};
    }
    const Operand& its = call_.tensor(slot);
    FusedTensor tensor{const_cast<void*>(its.data()), its.last_stride(), 0, 0, nullptr};
    if (fused_.row_rank(slot) == 2) {
      tensor.table_rows = its.shape()[its.shape().size() - 2];
      tensor.table_stride = its.stride(its.shape().size() - 2);
    }
    return tensor;
  }

  std::int64_t stride(Slot slot, std::size_t dim) const {
    if (slot < first_stored_) return rows_.stride(slot, dim);
    std::int64_t inner = stored(slot).width;
    while (dim-- > 0) inner *= rows_.sizes[dim];
    return inner;
  }

  const fusion::Node& stored(Slot slot) const {
    return *plan_.schedule.stored[slot - first_stored_];
  }
  void* at(std::size_t offset) const { return static_cast<std::byte*>(call_.workspace()) + offset; }

  const FusedOp& fused_;
  const Call& call_;
  const Launcher& launcher_;
  const Rows rows_;
  const FusedOp::Plan& plan_;
  Slot first_stored_;
  Room room_;
};

}  // namespace

[[gnu::flatten]] void launch_fused(const FusedOp& fused, const Call& call,
                                   const Launcher& launcher) {
  FusedCall(fused, call, launcher).run();
}

std::size_t fused_workspace(const FusedOp& fused, const Call& call) {
  const Rows rows(fused, call);
  std::size_t most = 0;
  for (const FusedOp::Plan& plan : fused.plans()) {
    Room room;
    for (const fusion::NodePtr& node : plan.schedule.stored) room.take(stored_bytes(*node, rows));
    for (const TiledBody& kernel : plan.schedule.kernels) {
      const Summing summing(kernel, rows, most_multiprocessors);
      for (Set left = summing.is_direct ? 0 : summing.tensors; left != 0; left &= left - 1)
        room.take(
            summing.partial_bytes(rows.output(kernel.body.tensors[std::countr_zero(left)].slot)));
    }
    most = std::max(most, room.used);
  }
  return most;
}

}  // namespace fusejit
