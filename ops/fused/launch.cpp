// The host's side of templates/fused: the arguments and the launches that cover a call.
#include "ops/fused/call_tensors.hpp"
#include "ops/fused/products.hpp"
#include "ops/fused/summing.hpp"

namespace fusejit {
namespace {

using fusion::Output;
using fusion::Slot;
using fusion::TiledBody;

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
        tensors_(scheduled, schedule_, call, rows_),
        workspace_bytes_(workspace_bytes) {}

  void run(const std::vector<OpKernel>& kernels) {
    for (const fusion::NodePtr& node : schedule_.stored) take(stored_bytes(*node, rows_));
    for (std::size_t i = 0; const TiledBody& kernel : schedule_.kernels) {
      if (kernel.has_products()) [[unlikely]]
        launch_products(kernel, kernels.at(i++), tensors_, launcher_);
      else
        launch(kernel, kernels.at(i++));
    }
  }

 private:
  void* take(std::int64_t bytes) {
    if (room_.used + bytes > workspace_bytes_)
      reject("{} has given itself too small a workspace", call_.op().name);
    return tensors_.at(room_.take(bytes));
  }

  void launch(const TiledBody& kernel, const OpKernel& op_kernel) {
    const fusion::Tiling& tiling = kernel.tiling;
    const auto& all = kernel.body.tensors;
    std::array<Word, ArgumentWriter::most_words> words;
    ArgumentWriter arguments(words.data(), tensors_, kernel.body);

    const auto& device = launcher_.device();
    Summing summing(kernel, rows_, device.multiprocessors, has_large_shared_memory(device.arch),
                    workspace_bytes_ - room_.used);
    RowMapWriter& map = arguments.map;
    arguments.add_axes(~summing.kept);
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
      FusedTensor tensor = tensors_.describe(all[i].slot);
      if (tiling.sums) tensor.step = walked[2 + i] * walk_stride << size_shift(all[i].dtype);
      if ((summing.tensors & set_of(i)) != 0 && !summing.is_direct()) {
        partials[i] = tensor.partials =
            static_cast<float*>(take(summing.partial_bytes(rows_.output(all[i].slot))));
      } else {
        is_aligned &= tensors_.is_aligned(all[i]);
      }
      arguments.set(i, tensor);
    }
    arguments.set(summing.walk);
    arguments.add_axes(summing.kept);

    const std::int64_t teams =
        divide_up(rows_.count * kernel.body.groups * tiling.tiles, tiling.block_rows);
    if (map.finish() > 0) {
      launcher_.launch_with({&op_kernel, is_aligned},
                            tiling.sums ? summing.geometry()
                                        : Geometry{teams * tiling.cluster,
                                                   {tiling.row_threads, tiling.block_rows},
                                                   0,
                                                   tiling.cluster},
                            as_argument(words.data(), arguments.end()));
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
    const FusedTensor tensor = tensors_.describe(slot);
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

  const ScheduledGraph& scheduled_;
  const Call& call_;
  const Launcher& launcher_;
  const OpKernel& sums_kernel_;
  const CallRows rows_;
  const fusion::Schedule& schedule_;
  const CallTensors tensors_;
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
