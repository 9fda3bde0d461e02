/// The part of NCCL's binary interface that fusejit uses, so that building needs no NCCL.
/// tests/libraries/interfaces_test.cpp compares it with the real header.
#pragma once

#include <array>
#include <cstddef>

#include "fusejit/tensor.hpp"

namespace fusejit::nccl {

using Handle = void*;

enum Result { success = 0, system_error = 2, in_progress = 7 };
enum DataType { uint64 = 5, fp16 = 6, fp32 = 7, bf16 = 9 };
enum Reduction { sum = 0, maximum = 2 };

struct UniqueId {
  std::array<char, 128> bytes;
};

/// As of NCCL 2.14. Later versions fill in the fields that they have added.
struct Settings {
  std::size_t size = sizeof(Settings);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
};

// Each returns a Result.
using GetUniqueId = int(UniqueId*);
using Join = int(Handle*, int ranks, UniqueId, int rank, Settings*);
using GetState = int(Handle, int* state);
using End = int(Handle);
using Group = int();
using AllReduce = int(const void* from, void* to, std::size_t count, DataType, Reduction, Handle,
                      Stream);
using Explain = const char*(int);

}  // namespace fusejit::nccl
