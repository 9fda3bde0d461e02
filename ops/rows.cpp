#include "ops/rows.hpp"

#include <algorithm>
#include <bit>

#include "ops/launch.hpp"

namespace fusejit {
namespace {

constexpr int warp_size = 32;
constexpr int max_access_bytes = 16;
constexpr int max_row_threads = 1024;
constexpr int shared_block_threads = 128;

}  // namespace

RowTiling::RowTiling(std::int64_t width, DType dtype) {
  const int element_bytes = dtype == DType::fp32 ? 4 : 2;
  pack = static_cast<int>(std::min<std::int64_t>(max_access_bytes / element_bytes, width & -width));
  const auto packs = static_cast<int>(width) / pack;

  // Two full-width loads a thread keep the memory system busy and a lone row quick. Narrower
  // packs make up the bytes with more of them.
  const int wanted = std::min(2 * max_access_bytes / (pack * element_bytes), 8);
  const int threads = (packs + wanted - 1) / wanted;
  row_threads = threads <= warp_size
                    ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(threads)))
                    : std::min((threads + warp_size - 1) / warp_size * warp_size, max_row_threads);
  block_rows = row_threads <= warp_size ? shared_block_threads / row_threads : 1;

  // A full block leaves each thread 64 registers. A row that does not fit in them takes several
  // slices, small enough for two to be held at once.
  const int needed = (packs + row_threads - 1) / row_threads;
  slice_packs = needed <= std::max(wanted, 4) ? needed : wanted;
}

Params RowTiling::constants() const {
  return {{"pack", pack},
          {"slice_packs", slice_packs},
          {"row_threads", row_threads},
          {"block_rows", block_rows}};
}

LaunchConfig RowTiling::launch_config(std::int64_t rows, Stream stream, int device) const {
  return {.grid = ceil_div(rows, block_rows),
          .block = {row_threads, block_rows},
          .stream = stream,
          .device = device};
}

}  // namespace fusejit
