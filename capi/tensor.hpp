/// Between DLPack's tensors and types, and ours.
#pragma once

#include "fusejit/fusejit.h"
#include "fusejit/tensor.hpp"

namespace fusejit::capi {

DType from_dlpack(fusejit_dtype dtype);
fusejit_dtype to_dlpack(DType dtype);

/// Throws unless it is well-formed and on a GPU. A contiguous one gets no strides.
Tensor from_dlpack(const fusejit_tensor* given);

/// Those of a contiguous tensor. Sizes that no tensor can have make them wrap around.
Dims contiguous_strides(const Dims& shape);

}  // namespace fusejit::capi
