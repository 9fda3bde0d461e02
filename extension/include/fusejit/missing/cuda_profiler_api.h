/// The headers in pip's CUDA packages lack this one. It is found only where a toolkit has none.
#pragma once

#include <driver_types.h>

extern "C" cudaError_t cudaProfilerStart();
extern "C" cudaError_t cudaProfilerStop();
