// fusejit declares the little of cuBLASLt and NCCL that it calls. Where their headers are
// installed, these compare the two.
#include "libraries/cublas_api.hpp"
#include "libraries/nccl_api.hpp"
#include "tests/helpers.hpp"
#include "tests/runner.hpp"

#if __has_include(<cublasLt.h>) && __has_include(<crt/host_defines.h>)
#include <cublasLt.h>
#endif
#if __has_include(<nccl.h>) && __has_include(<crt/host_defines.h>)
#include <nccl.h>
#endif

TEST_CASE("our declarations of cuBLASLt agree with its header") {
#ifndef CUBLAS_VERSION
  SKIP("cublasLt.h is not installed");
#else
  using namespace fusejit::cublas;
  const std::vector<std::pair<std::size_t, std::size_t>> pairs{
      {fp32, CUDA_R_32F},
      {fp16, CUDA_R_16F},
      {bf16, CUDA_R_16BF},
      {in_fp32, CUBLAS_COMPUTE_32F},
      {in_tf32, CUBLAS_COMPUTE_32F_FAST_TF32},
      {as_it_is, CUBLAS_OP_N},
      {transposed, CUBLAS_OP_T},
      {operation_a, CUBLASLT_MATMUL_DESC_TRANSA},
      {operation_b, CUBLASLT_MATMUL_DESC_TRANSB},
      {epilogue, CUBLASLT_MATMUL_DESC_EPILOGUE},
      {bias_pointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER},
      {workspace_bytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES},
      {reductions, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK},
      {alignment_a, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES},
      {alignment_a + 1, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES},
      {alignment_a + 2, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES},
      {alignment_a + 3, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES},
      {epilogue_bias, CUBLASLT_EPILOGUE_BIAS},
      {reduction_in_compute_type, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
      {not_supported, CUBLAS_STATUS_NOT_SUPPORTED},
      {sizeof(Heuristic), sizeof(cublasLtMatmulHeuristicResult_t)},
      {offsetof(Heuristic, algorithm), offsetof(cublasLtMatmulHeuristicResult_t, algo)}};
  for (const auto& [ours, theirs] : pairs) CHECK_EQ(ours, theirs);
#endif
}

TEST_CASE("our declarations of NCCL agree with its header") {
#ifndef NCCL_VERSION_CODE
  SKIP("nccl.h is not installed");
#else
  using namespace fusejit::nccl;
  const ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const std::vector<std::pair<std::size_t, std::size_t>> pairs{
      {success, ncclSuccess},
      {system_error, ncclSystemError},
      {in_progress, ncclInProgress},
      {uint64, ncclUint64},
      {fp16, ncclFloat16},
      {fp32, ncclFloat32},
      {bf16, ncclBfloat16},
      {sum, ncclSum},
      {maximum, ncclMax},
      {sizeof(UniqueId), sizeof(ncclUniqueId)},
      {Settings().magic, config.magic},
      {Settings().version, NCCL_VERSION(2, 14, 0)},
      {offsetof(Settings, version), offsetof(ncclConfig_t, version)},
      {offsetof(Settings, blocking), offsetof(ncclConfig_t, blocking)}};
  for (const auto& [ours, theirs] : pairs) CHECK_EQ(ours, theirs);
#endif
}
