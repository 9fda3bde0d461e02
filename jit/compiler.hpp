#pragma once

#include "jit/program.hpp"
#include "jit/toolchain.hpp"
#include "support/binary.hpp"

namespace fusejit {

/// Compiles `program` to run on `arch`. Thread-safe, and needs no GPU.
Binary compile(const Toolchain& toolchain, const Program& program, Arch arch);

/// One cubin with several kernels.
struct Module {
  struct Kernel {
    std::string symbol;
    std::vector<std::uint32_t> parameter_sizes;
  };

  std::string cubin;
  std::string ptx;
  std::vector<Kernel> kernels;
};

/// Likewise, for the kernels that these C++ expressions name, in place of the program's entry
/// point. One that starts with & names a variable.
Module compile_module(const Toolchain& toolchain, const Program& program, Arch arch,
                      const std::vector<std::string>& kernels);

/// The newest architecture that this NVRTC compiles for and a GPU of `arch` runs. If there is none,
/// `arch` itself. Loads NVRTC.
Arch nearest_supported(const Toolchain& toolchain, Arch arch);

/// Throws unless this NVRTC compiles for `arch`. Loads NVRTC.
void check_supported(const Toolchain& toolchain, Arch arch);

/// The PTX for the virtual architecture of `arch`, which a newer GPU can run too.
std::string compile_to_ptx(const Toolchain& toolchain, const Program& program, Arch arch);

}  // namespace fusejit
