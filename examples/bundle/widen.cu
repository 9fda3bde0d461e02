#include <cuda_bf16.h>

// One block per row of N values.
__global__ void widen(float* out, const __nv_bfloat16* x) {
  const size_t row = size_t{blockIdx.x} * N;
  for (int i = threadIdx.x; i < N; i += blockDim.x) out[row + i] = __bfloat162float(x[row + i]);
}
