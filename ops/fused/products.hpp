/// The host's side of templates/fused/products.cuh.
#pragma once

#include "ops/fused/call_tensors.hpp"

namespace fusejit {

/// The first two are those of any generated kernel. Short tiles are for the fewest rows.
enum class ProductVariant : std::uint8_t { strided, tall, short_tiles, count };

/// What products.cuh reads from a Spec, beyond what every generated kernel does.
Params product_constants(const fusion::TiledBody& kernel, ProductVariant variant);

/// Whether its weights' rows can all start on 16 bytes.
bool can_be_aligned(const fusion::TiledBody& kernel);

void launch_products(const fusion::TiledBody& kernel, const OpKernel& op_kernel,
                     const CallTensors& tensors, const Launcher& launcher);

}  // namespace fusejit
