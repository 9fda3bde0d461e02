#include "ops/fused/products.hpp"

#include "templates/fused/product_arguments.h"

namespace fusejit {
namespace {

using fusion::Body;
using fusion::TiledBody;

constexpr int tile_rows = 16;  ///< Of weights.

DType factor_dtype(const Body& body) { return body.tensors[body.factor].dtype; }
int short_rows(const Body& body) { return factor_dtype(body) == DType::fp32 ? 4 : 8; }

/// Cuts each segment into tiles of `height` rows of weights.
void cut_into_tiles(FusedProducts& products, const Body& body, int height) {
  products.tiles = 0;
  for (std::size_t i = 0; const Body::Loop& loop : body.loops) {
    FusedProducts::Segment& segment = products.segments[i++];
    segment.columns = static_cast<int>(loop.packs);
    segment.tile_columns = height / static_cast<int>(loop.weights.size());
    segment.first_tile = products.tiles;
    segment.end_tile = products.tiles += divide_up(segment.columns, segment.tile_columns);
  }
}

/// The lowest tiles that take no more turns than the highest. A few blocks with one more turn than
/// the others would leave most of the bandwidth idle.
void cut_evenly(FusedProducts& products, const Body& body, int blocks) {
  cut_into_tiles(products, body, tile_rows);
  const int most = divide_up(products.tiles, blocks) * blocks;
  const auto least = static_cast<int>(std::int64_t{tile_rows} * (products.tiles - 1) / most);
  for (int height = std::max(least, 4);; ++height) {
    cut_into_tiles(products, body, height);
    if (products.tiles <= most) return;
  }
}

/// Gives the end of what it wrote.
Word* write_arguments(Word* start, const CallTensors& tensors, const Body& body, bool& is_aligned) {
  ArgumentWriter arguments(start, tensors, body);
  for (std::size_t i = 0; const Body::Tensor& each : body.tensors) {
    arguments.set(i++, tensors.describe(each.slot));
    is_aligned &= tensors.is_aligned(each);
  }
  arguments.set(FusedWalk{});
  arguments.add_axes(~Set{0});
  arguments.map.finish();
  return arguments.end();
}

void find_weights(FusedProducts& products, const Body& body, const CallTensors& tensors) {
  for (std::size_t i = 0; const Body::Loop& loop : body.loops) {
    FusedProducts::Segment& segment = products.segments[i++];
    for (std::size_t which = 0; const int weight : loop.weights) {
      const fusion::Slot slot = body.tensors[weight].slot;
      for (std::size_t dim = 0; dim < tensors.rows.sizes.size(); ++dim) {
        if (tensors.stride(slot, dim) != 0)
          reject("{}: all rows of a product must share one weight", tensors.call.op().name);
      }
      const FusedTensor its = tensors.describe(slot);
      segment.weights[which] = its.data;
      segment.strides[which++] = its.stride;
    }
  }
}

}  // namespace

bool can_be_aligned(const TiledBody& kernel) {
  const Body& body = kernel.body;
  return !kernel.has_products() || body.factor_width % body.tensors[body.factor].alignment == 0;
}

Params product_constants(const TiledBody& kernel, ProductVariant variant) {
  const Body& body = kernel.body;
  const bool is_short = variant == ProductVariant::short_tiles;
  const bool has_room = is_short || factor_dtype(body) != DType::fp32;
  const bool is_packed = variant != ProductVariant::strided && can_be_aligned(kernel);
  return {{"factor_dtype", factor_dtype(body)},
          {"in_features", body.factor_width},
          {"segments", std::ssize(body.loops)},
          {"rows", is_short ? short_rows(body) : fusion::max_product_rows},
          {"columns", tile_rows},
          {"warps", kernel.tiling.row_threads / 32},
          {"depth", !is_packed || !has_room             ? 1
                    : factor_dtype(body) == DType::fp32 ? 2
                                                        : 4},
          {"held_rows", is_short && kernel.prologue ? fusion::held_factor_rows(body) : 0}};
}

[[gnu::noinline]] void launch_products(const TiledBody& kernel, const OpKernel& op_kernel,
                                       const CallTensors& tensors, const Launcher& launcher) {
  using enum FusedProducts::Prologue;
  const Body& body = kernel.body;
  const std::int64_t rows = tensors.rows.count;
  if (rows == 0) return;
  constexpr std::size_t product_words = sizeof(FusedProducts) / sizeof(Word);
  std::array<Word, product_words + 2 * ArgumentWriter::most_words> words;
  bool is_aligned = true;
  Word* end = write_arguments(&words[product_words], tensors, body, is_aligned);
  if (kernel.prologue) end = write_arguments(end, tensors, kernel.prologue->body, is_aligned);
  const ProductVariant variant = !is_aligned && can_be_aligned(kernel) ? ProductVariant::strided
                                 : rows > short_rows(body)             ? ProductVariant::tall
                                                           : ProductVariant::short_tiles;

  FusedProducts products{};
  products.rows = static_cast<int>(rows);
  const int resident = launcher.device().multiprocessors * kernel.tiling.resident_blocks;
  find_weights(products, body, tensors);
  cut_evenly(products, body, resident);
  const auto launch = [&](FusedProducts::Prologue prologue, std::int64_t blocks) {
    products.prologue = prologue;
    std::memcpy(words.data(), &products, sizeof products);
    launcher.launch_with({&op_kernel, static_cast<int>(variant)},
                         {blocks, kernel.tiling.row_threads}, as_argument(words.data(), end));
  };
  const bool is_held = kernel.prologue && variant == ProductVariant::short_tiles &&
                       rows <= fusion::held_factor_rows(body);
  if (kernel.prologue && !is_held) launch(alone, rows);
  launch(is_held ? held : none, std::min(products.tiles, resident));
}

}  // namespace fusejit
