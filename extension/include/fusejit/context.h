/// Stands in for ATen/cuda/CUDAContext.h, which also brings cuBLAS.
#include <fusejit/torch.h>

#if FUSEJIT_USES_CUBLAS
#include <cublas_v2.h>
#endif
