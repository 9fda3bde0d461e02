// The host's side of templates/fused: the arguments and the launches that cover a call.
#include <cstring>

#include "ops/fused/summing.hpp"

namespace fusejit {
namespace {

using fusion::Output;
using fusion::Slot;
using fusion::TiledBody;

/// Hands out a workspace from its start.
struct Room {
  std::size_t take(std::int64_t bytes) {
    return std::exchange(used, used + divide_up(bytes, 16) * 16);
  }

  std::size_t used = 0;
};

std::int64_t stored_bytes(const fusion::Node& node, const CallRows& rows) {
  return rows.count * node.width << size_shift(node.dtype);
}

/// How one launch of add_fused_sums covers some sums.
struct SumsGrid {
  explicit SumsGrid(std::span<const FusedSum> sums) : count(std::ssize(sums)) {
    const auto threads_for = [](std::int64_t items, std::int64_t most) {
      return static_cast<std::int64_t>(
          std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(divide_up(items, 4), most)));
    };
    for (const FusedSum& sum : sums)
      term_threads = std::max(term_threads, threads_for(sum.terms.rows, 64));
    const std::int64_t room = GeneratedKernels::sums_threads / term_threads;
    for (const FusedSum& sum : sums) lanes = std::max(lanes, threads_for(sum.width, room));
    rows = std::min<std::int64_t>(room / lanes, 64);
    for (const FusedSum& sum : sums) {
      blocks = std::max<std::int64_t>(
          blocks, divide_up(sum.rows.rows, rows) * divide_up(sum.width, 4 * lanes));
    }
  }

  Geometry geometry() const { return {{blocks, count}, {lanes, term_threads, rows}}; }

  std::int64_t count, blocks = 0, lanes = 1, term_threads = 1, rows = 1;
};

/// Many short sums beside one long one would leave most threads idle. A launch of their own costs
/// as much as a thousand blocks.
bool can_share_a_launch(std::span<const FusedSum> sums) {
  const SumsGrid all(sums), others(sums.first(sums.size() - 1)), last(sums.last(1));
  return all.blocks <= others.blocks + last.blocks + 1000;
}

class GeneratedCall {
 public:
  GeneratedCall(const ScheduledGraph& scheduled, const Call& call, const Launcher& launcher,
                const OpKernel& sums_kernel, std::size_t workspace_bytes)
      : scheduled_(scheduled),
        call_(call),
        launcher_(launcher),
        sums_kernel_(sums_kernel),
        rows_(scheduled, call),
        schedule_(scheduled.schedule_for(launcher.device().arch)),
        workspace_bytes_(workspace_bytes) {}

  void run(const std::vector<OpKernel>& kernels) {
    for (const fusion::NodePtr& node : schedule_.stored) take(stored_bytes(*node, rows_));
    for (std::size_t i = 0; i < schedule_.kernels.size(); ++i)
      launch(schedule_.kernels[i], kernels.at(i));
  }

 private:
  void* take(std::int64_t bytes) {
    if (room_.used + bytes > workspace_bytes_)
      reject("{} has given itself too small a workspace", call_.op().name);
    return at(room_.take(bytes));
  }

  void launch(const TiledBody& kernel, const OpKernel& op_kernel) {
    const fusion::Tiling& tiling = kernel.tiling;
    const auto& all = kernel.body.tensors;
    // A FusedArguments.
    constexpr std::size_t tensor_words = sizeof(FusedTensor) / sizeof(Word),
                          walk_words = sizeof(FusedWalk) / sizeof(Word);
    std::array<Word,
               Signature::capacity*(tensor_words + 1) + RowMapWriter::words(Signature::capacity)>
        words;
    const std::size_t numbers = scheduled_.graph.number_places.size();
    Word* const walk_at = &words[all.size() * tensor_words];
    Word* const map_at = walk_at + walk_words + numbers / 2 + 1;

    const auto& device = launcher_.device();
    Summing summing(kernel, rows_, device.multiprocessors, has_large_shared_memory(device.arch),
                    workspace_bytes_ - room_.used);
    RowMapWriter map(map_at, all.size());
    const auto add_axes = [&](Set chosen) {
      for (std::size_t dim = 0; dim < rows_.sizes.size(); ++dim) {
        if ((chosen & set_of(dim)) != 0)
          map.add(rows_.sizes[dim], [&](std::size_t i) { return stride(all[i].slot, dim); });
      }
    };
    add_axes(~summing.kept);
    const Word* walked = nullptr;
    std::int64_t walk_stride = 0;
    if (tiling.sums && scheduled_.sums_in_order) {
      walked = map.outermost();
      walk_stride = summing.walk_in_order(walked[0]);
    } else if (tiling.sums) {
      walked = map.turn_longest_outward();
      walk_stride = summing.walk_along(walked[0]);
    }

    bool is_aligned = true;
    std::array<float*, Signature::capacity> partials;
    for (std::size_t i = 0; i < all.size(); ++i) {
      FusedTensor tensor = describe(all[i].slot);
      if (tiling.sums) tensor.step = walked[2 + i] * walk_stride << size_shift(all[i].dtype);
      if ((summing.tensors & set_of(i)) != 0 && !summing.is_direct()) {
        partials[i] = tensor.partials =
            static_cast<float*>(take(summing.partial_bytes(rows_.output(all[i].slot))));
      } else if (all[i].slot < rows_.tensors()) {
        is_aligned &= rows_.tensor(all[i].slot).has_aligned_rows(all[i].alignment);
      }
      std::memcpy(&words[i * tensor_words], &tensor, sizeof tensor);
    }
    std::memcpy(walk_at, &summing.walk, sizeof summing.walk);
    std::array<float, 18> values{};
    for (std::size_t i = 0; i < numbers; ++i) values[i] = call_.real_option(i);
    std::memcpy(walk_at + walk_words, &values, (numbers / 2 + 1) * sizeof(Word));
    add_axes(summing.kept);
    const Word* end = map_at + RowMapWriter::words(all.size());

    const std::int64_t teams =
        divide_up(rows_.count * kernel.body.groups * tiling.tiles, tiling.block_rows);
    if (map.finish() > 0) {
      launcher_.launch_with(
          {&op_kernel, is_aligned},
          tiling.sums ? summing.geometry()
                      : Geometry{teams * tiling.cluster,
                                 {tiling.row_threads, tiling.block_rows},
                                 0,
                                 tiling.cluster},
          Argument{words.data(), static_cast<std::size_t>(end - words.data()) * sizeof(Word)});
    }
    if (!tiling.sums) return;
    if (!summing.is_direct()) return add_sums(kernel, summing, partials.data());
    static constexpr FusedSums none{};
    launcher_.prepare(sums_kernel_, none);
  }

  [[gnu::noinline]] void add_sums(const TiledBody& kernel, const Summing& summing,
                                  float* const* partials) const {
    for (Set left = summing.tensors; left != 0;) {
      FusedSums all;
      const std::span<FusedSum> sums = all.sums;
      std::size_t count = 0;
      for (; left != 0 && count < sums.size(); left &= left - 1, ++count) {
        const int tensor = std::countr_zero(left);
        describe_sum(sums[count], kernel.body.tensors[tensor].slot, summing);
        sums[count].partials = partials[tensor];
        if (count > 0 && !can_share_a_launch(sums.first(count + 1))) break;
      }
      launcher_.launch(sums_kernel_, 0, SumsGrid(sums.first(count)).geometry(), all);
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
              [&](auto) { return output.pitch() / output.parts; });
    std::int64_t spacing = summing.walk.blocks * output.pitch();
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
    if (slot >= rows_.tensors()) {
      Room before;
      for (Slot each = rows_.tensors(); each < slot; ++each)
        before.take(stored_bytes(stored(each), rows_));
      return {at(before.used), 1, 0, 0, 0, nullptr};
    }
    const Operand& its = rows_.tensor(slot);
    FusedTensor tensor{const_cast<void*>(its.data()), its.last_stride(), 0, 0, 0, nullptr};
    if (scheduled_.row_rank(slot) == 2) {
      tensor.table_rows = its.shape()[its.shape().size() - 2];
      tensor.table_stride = its.stride(its.shape().size() - 2);
    }
    return tensor;
  }

  std::int64_t stride(Slot slot, std::size_t dim) const {
    if (slot < rows_.tensors()) return rows_.stride(slot, dim);
    std::int64_t inner = stored(slot).width;
    while (dim-- > 0) inner *= rows_.sizes[dim];
    return inner;
  }

  const fusion::Node& stored(Slot slot) const { return *schedule_.stored[slot - rows_.tensors()]; }
  void* at(std::size_t offset) const { return static_cast<std::byte*>(call_.workspace()) + offset; }

  const ScheduledGraph& scheduled_;
  const Call& call_;
  const Launcher& launcher_;
  const OpKernel& sums_kernel_;
  const CallRows rows_;
  const fusion::Schedule& schedule_;
  std::size_t workspace_bytes_;
  Room room_;
};

}  // namespace

[[gnu::flatten]] void GeneratedKernels::launch(const Call& call, const Launcher& launcher, int form,
                                               std::size_t workspace_bytes) const {
  GeneratedCall(definition_(call, form), call, launcher, sums_kernel_, workspace_bytes)
      .run(kernels_[form]);
}

std::size_t ScheduledGraph::workspace(const Call& call) const {
  const CallRows rows(*this, call);
  std::size_t most = 0;
  for (const fusion::Schedule& schedule : schedules) {
    Room room;
    for (const fusion::NodePtr& node : schedule.stored) room.take(stored_bytes(*node, rows));
    for (const TiledBody& kernel : schedule.kernels) {
      const Summing summing(kernel, rows, Summing::most_multiprocessors);
      for (Set left = summing.is_direct() ? 0 : summing.tensors; left != 0; left &= left - 1)
        room.take(
            summing.partial_bytes(rows.output(kernel.body.tensors[std::countr_zero(left)].slot)));
    }
    most = std::max(most, room.used);
  }
  return most;
}

}  // namespace fusejit
