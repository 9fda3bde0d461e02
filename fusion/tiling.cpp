// Chooses a kernel's thread map. The figures are an H100's.
#include <algorithm>
#include <bit>

#include "fusion/schedule.hpp"

namespace fusejit::fusion {

namespace {

using Sink = Body::Sink;

constexpr int warp = 32, max_cluster = 8;

/// NVRTC takes about a second for a kernel with this many operations, once it is unrolled.
constexpr std::int64_t max_unrolled = 6000;

constexpr std::int64_t ceiling(std::int64_t count, std::int64_t by) {
  return (count + by - 1) / by;
}

std::int64_t power_from(std::int64_t least) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(least));
}

int whole_warps(std::int64_t threads) {
  return static_cast<int>(threads <= warp ? power_from(threads) : ceiling(threads, warp) * warp);
}

/// What a row asks of its threads.
struct Demand {
  explicit Demand(const Body& body) : has_functions(body.function_registers > 0) {
    for (const Body::Loop& loop : body.loops) {
      if (loop.packs > packs) std::tie(packs, pack) = std::pair(loop.packs, loop.pack);
    }
    const auto reduced =
        body.loads_for([](const Sink& it) { return it.kind == Sink::Kind::reduce; });
    for (int id = 0; const Body::Load& load : body.loads) {
      const auto size = static_cast<std::int64_t>(size_of(load.dtype));
      const std::int64_t its_packs = body.loops[load.loop].packs;
      const std::int64_t its = its_packs * ceiling(load.count * size, 4);
      registers += its;
      if (std::ranges::binary_search(reduced, id++)) reduced_registers += its;
      if (!load.is_broadcast) own_bytes += its_packs * load.count * size;
      widest_load = std::max(widest_load, load.count * size);
    }
    const auto later = body.loads_for([](const Sink& it) { return it.stage > 0; });
    rereads = std::ranges::find_first_of(later, reduced) != later.end();
    for (const Sink& sink : body.sinks) {
      const Body::Loop& loop = body.loops[sink.loop];
      if (sink.kind == Sink::Kind::sum_over_rows) registers += loop.packs * loop.pack;
    }
    most_steps = std::max<std::int64_t>(max_unrolled / pack / std::ssize(body.terms), 1);
  }

  /// Enough for `bytes` of a tensor to be in flight in each thread, if `budget` registers hold it.
  std::int64_t steps_for(std::int64_t bytes, std::int64_t budget) const {
    const std::int64_t fitting = budget * packs / std::max<std::int64_t>(registers, 1);
    return std::max<std::int64_t>(std::min({bytes / widest_load, fitting, most_steps, packs}), 1);
  }

  /// Whether its width allows only narrow accesses.
  bool is_odd() const { return pack < 4; }

  std::int64_t packs = 0, pack = 1;
  std::int64_t registers = 0;          ///< To hold all of its loads, and its sums over rows.
  std::int64_t reduced_registers = 0;  ///< For the loads that its reductions need.
  std::int64_t own_bytes = 0;          ///< What it reads that other rows do not.
  std::int64_t widest_load = 4, most_steps;
  bool has_functions;
  bool rereads;  ///< Whether what is reduced is needed again afterwards.
};

/// Spreads the packs evenly over at most `threads` in each block of the cluster.
Tiling spread(const Demand& demand, std::int64_t threads, std::int64_t cluster) {
  const std::int64_t steps = ceiling(demand.packs, threads * cluster);
  return {.row_threads = whole_warps(ceiling(demand.packs, steps * cluster)),
          .steps = static_cast<int>(steps),
          .cluster = static_cast<int>(cluster)};
}

/// With no reduction, threads are not tied to rows, and a lone row spreads over the GPU.
Tiling in_tiles(const Demand& demand, bool sums) {
  // Each tile leaves a row of partial sums, so tiles that sum are narrow and take many rows.
  const std::int64_t narrow = demand.is_odd() ? 32 : 16;
  const std::int64_t widest = sums ? narrow : 128, block = sums ? 256 : 128;
  // Two tensors keep as many bytes in flight as two steps do.
  const std::int64_t bytes = demand.own_bytes >= 32 * demand.packs ? 16 : 32;
  std::int64_t steps = std::min<std::int64_t>(demand.steps_for(bytes, sums ? 24 : 32), 8);
  if (sums) steps = power_from(steps + 1) / 2;  // So that a call can halve them.
  const std::int64_t tiles = ceiling(demand.packs, widest * steps);
  const std::int64_t threads = ceiling(demand.packs, tiles * steps);
  Tiling tiling{.row_threads = tiles > 1 ? whole_warps(threads) : static_cast<int>(threads),
                .steps = static_cast<int>(steps),
                .tiles = tiles};
  tiling.block_rows = static_cast<int>(block / tiling.row_threads);
  return tiling;
}

/// Which inputs broadcast must not matter here, since that may change with the batch.
Tiling for_reductions(const Demand& demand, bool has_clusters) {
  std::int64_t threads = ceiling(demand.packs, demand.steps_for(32, 48));
  if (demand.steps_for(64, demand.has_functions ? 32 : 48) * warp >= demand.packs)
    threads = std::min<std::int64_t>(threads, warp);
  // A warp that takes a row alone needs no barrier. An H100 starts one block every 1.6 ns, so
  // short rows share one.
  if (threads <= warp) {
    Tiling tiling = spread(demand, whole_warps(threads), 1);
    tiling.block_rows = 128 / tiling.row_threads;
    return tiling;
  }
  // A multiprocessor needs three blocks to overlap one row's loads with another's stores.
  if (threads <= 448) return spread(demand, whole_warps(threads), 1);
  const auto blocks = power_from(ceiling(demand.reduced_registers, demand.is_odd() ? 8192 : 4096));
  // With nothing to hold, more blocks would only shorten a lone row's time.
  const std::int64_t most = demand.rereads || blocks > 16 ? max_cluster : 4;
  const std::int64_t cluster = has_clusters ? std::min(blocks, most) : 1;
  for (const std::int64_t each : {256, 512}) {
    const Tiling held = spread(demand, each, cluster);
    const std::int64_t room = each == 512 && demand.rereads ? 64 : 32;
    if (demand.reduced_registers <= room * held.team() && demand.registers <= 96 * held.team() &&
        held.steps <= demand.most_steps && (cluster == blocks || demand.rereads))
      return held;
  }
  return {.row_threads = 512,
          .steps = static_cast<int>(demand.steps_for(64, 48)),
          .cluster = static_cast<int>(cluster),
          .is_streamed = true};
}

/// A thread keeps its columns' sums in registers from row to row.
std::optional<Tiling> for_reductions_and_sums(const Demand& demand, bool has_clusters) {
  constexpr std::int64_t budget = 80;
  constexpr std::int64_t most_threads = 512;
  const bool is_short = !demand.is_odd() && demand.packs * demand.pack <= 1024;
  std::int64_t steps = demand.steps_for(is_short ? 16 : 32, budget);
  // A cluster is quicker than more steps, unless the packs are narrow.
  if (steps * most_threads * (has_clusters && !demand.is_odd() ? max_cluster : 1) < demand.packs)
    steps = demand.steps_for(64, budget);
  const std::int64_t threads = ceiling(demand.packs, steps);
  auto cluster = power_from(ceiling(threads, most_threads));
  if (has_clusters && cluster < max_cluster && threads / cluster > 256) cluster *= 2;
  if (cluster > (has_clusters ? max_cluster : 1)) return std::nullopt;
  Tiling tiling = spread(demand, whole_warps(ceiling(threads, cluster)), cluster);
  if (tiling.row_threads <= warp) tiling.block_rows = 256 / tiling.row_threads;
  return tiling;
}

/// Left alone, the compiler spends registers on one thread's latency, and too few threads fit.
int resident_blocks(const Body& body, const Demand& demand, const Tiling& tiling) {
  const std::int64_t registers =
      tiling.holds_all || tiling.is_streamed ? demand.registers : demand.reduced_registers;
  const std::int64_t held = ceiling(registers * tiling.steps, demand.packs);
  const auto blocks_with = [&](std::int64_t spare) {
    const std::int64_t each = std::clamp<std::int64_t>(ceiling(held + spare, 8) * 8, 40, 128);
    // Each quarter of a multiprocessor has its own registers, for whole warps.
    const std::int64_t warps = 16384 / (each * warp) * 4;
    return static_cast<int>(
        std::clamp<std::int64_t>(warps / ceiling(tiling.block_threads(), warp), 1, 16));
  };
  if (body.reductions.empty() && !tiling.sums) return blocks_with(24);
  if (body.reductions.empty()) return blocks_with(demand.is_odd() ? 48 : 56);
  const int functions = body.function_registers;
  if (!tiling.sums) return blocks_with(12 + (tiling.holds_all ? held / 2 : 24) + functions);
  // A lone block leaves memory idle at each barrier, which is worse than being short of registers.
  const int blocks = blocks_with(40 + functions);
  const bool is_starved =
      tiling.block_rows == 1 && (tiling.row_threads < 512 || tiling.cluster > 2);
  return blocks == 1 && is_starved ? blocks_with(24 + functions) : blocks;
}

}  // namespace

std::optional<Tiling> prologue_tiling(const Body& body) {
  const Demand demand(body);
  Tiling tiling = product_tiling;
  tiling.steps = static_cast<int>(ceiling(demand.packs, tiling.team()));
  tiling.stages = body.last_stage() + 1;
  if (demand.registers > 64 * tiling.team() || tiling.steps > demand.most_steps)
    return std::nullopt;
  return tiling;
}

std::optional<Tiling> choose_tiling(const Body& body, bool has_clusters) {
  const Demand demand(body);
  const bool sums = body.has(Sink::Kind::sum_over_rows);
  std::optional<Tiling> tiling;
  if (body.reductions.empty() && body.groups == 1)
    tiling = in_tiles(demand, sums);
  else
    tiling =
        sums ? for_reductions_and_sums(demand, has_clusters) : for_reductions(demand, has_clusters);
  if (!tiling) return std::nullopt;
  tiling->sums = sums;
  tiling->stages = body.last_stage() + 1;
  tiling->holds_all = sums || body.reductions.empty() ||
                      demand.registers == demand.reduced_registers ||
                      tiling->steps * demand.pack <= (tiling->block_rows > 1 ? 32 : 16);
  tiling->resident_blocks = resident_blocks(body, demand, *tiling);
  return tiling;
}

}  // namespace fusejit::fusion
