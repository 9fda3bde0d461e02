/// Stands in for torch's headers.
#ifndef FUSEJIT_TORCH_H
#define FUSEJIT_TORCH_H

// Extensions use these without including them. The two C names put the float overloads of abs and
// the rest in the global namespace, as they are with torch.
#include <algorithm>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <unordered_map>

#include <fusejit/aten/dispatch.h>
#include <fusejit/aten/functions.h>
#include <fusejit/aten/module.h>
#include <math.h>
#include <stdlib.h>

#if FUSEJIT_WITH_CUDA
#include <fusejit/aten/cuda.h>
#endif

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#endif
