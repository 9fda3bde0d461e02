/// The NVRTC library's functions, opened on first need.
#pragma once

#include <vector>

#include <nvrtc.h>

#include "jit/toolchain.hpp"
#include "support/shared_library.hpp"

namespace fusejit {

struct Nvrtc {
  /// One per library file, for the life of the process.
  static const Nvrtc& open(const Toolchain& toolchain);

  /// The numbers of the architectures that it compiles for.
  std::vector<int> architectures() const;

  void check(nvrtcResult result) const;

  SharedLibrary library;
  FUSEJIT_IMPORT(error_string, nvrtcGetErrorString);
  FUSEJIT_IMPORT(arch_count, nvrtcGetNumSupportedArchs);
  FUSEJIT_IMPORT(archs, nvrtcGetSupportedArchs);
  FUSEJIT_IMPORT(create, nvrtcCreateProgram);
  FUSEJIT_IMPORT(destroy, nvrtcDestroyProgram);
  FUSEJIT_IMPORT(add_name, nvrtcAddNameExpression);
  FUSEJIT_IMPORT(compile, nvrtcCompileProgram);
  FUSEJIT_IMPORT(lowered_name, nvrtcGetLoweredName);
  FUSEJIT_IMPORT(log_size, nvrtcGetProgramLogSize);
  FUSEJIT_IMPORT(log, nvrtcGetProgramLog);
  FUSEJIT_IMPORT(ptx_size, nvrtcGetPTXSize);
  FUSEJIT_IMPORT(ptx, nvrtcGetPTX);
  FUSEJIT_IMPORT(cubin_size, nvrtcGetCUBINSize);
  FUSEJIT_IMPORT(cubin, nvrtcGetCUBIN);
};

}  // namespace fusejit
