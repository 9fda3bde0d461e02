/// The part of cuBLASLt's binary interface that fusejit uses, so that building needs no cuBLAS.
/// tests/libraries/interfaces_test.cpp compares it with the real header.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "fusejit/tensor.hpp"

namespace fusejit::cublas {

using Handle = void*;  ///< Of any of its objects.

enum DataType { fp32 = 0, fp16 = 2, bf16 = 14 };
enum Compute { in_fp32 = 68, in_tf32 = 77 };
enum Operation { as_it_is = 0, transposed = 1 };
enum ProductAttribute { operation_a = 3, operation_b = 4, epilogue = 7, bias_pointer = 8 };
enum Preference { workspace_bytes = 1, reductions = 3, alignment_a = 5 };  // B, C and D follow A.

inline constexpr std::uint32_t epilogue_bias = 4;
inline constexpr std::uint32_t reduction_in_compute_type = 2;
inline constexpr int not_supported = 15;

struct Heuristic {
  std::array<std::uint64_t, 8> algorithm;
  std::size_t workspace_bytes;
  int status;
  float waves;
  std::array<int, 4> reserved;
};

// Each returns a status, which is 0 for success.
using Create = int(Handle*);
using Destroy = int(Handle);
using CreateProduct = int(Handle*, Compute, DataType scale);
using CreateLayout = int(Handle*, DataType, std::uint64_t rows, std::uint64_t columns,
                         std::int64_t spacing);
using SetAttribute = int(Handle, int attribute, const void* value, std::size_t bytes);
using GetHeuristic = int(Handle, Handle product, Handle a, Handle b, Handle c, Handle d,
                         Handle preference, int wanted, Heuristic*, int* found);
using Multiply = int(Handle, Handle product, const void* alpha, const void* a, Handle a_layout,
                     const void* b, Handle b_layout, const void* beta, const void* c,
                     Handle c_layout, void* d, Handle d_layout, const void* algorithm,
                     void* workspace, std::size_t workspace_bytes, Stream);
using StatusName = const char*(int);

}  // namespace fusejit::cublas
