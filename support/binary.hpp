/// What the compiler produces and the cache stores.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fusejit/kernel.hpp"

namespace fusejit {

/// Which compiler built a cubin. It is not part of a kernel's id: any build of a kernel will do.
struct CompilerId {
  int major = 0;
  int minor = 0;
  std::string build = {};  ///< NVRTC's GNU build id, which also settles the flags gated by version.
  int headers = 0;         ///< The toolkit headers' CUDART_VERSION; 0 if the kernel could use none.
  std::string tool = {};   ///< What built host code, such as "GCC". Empty for NVRTC.

  std::string name() const {
    return (tool.empty() ? "NVRTC" : tool) + ' ' + std::to_string(major) + '.' +
           std::to_string(minor);
  }
  bool operator==(const CompilerId&) const = default;
};

/// A file that NVRTC could reach in the toolkit's folders.
struct ToolkitHeader {
  std::string name;  ///< As an #include spells it.
  std::uint64_t checksum = 0;
};

struct Binary {
  std::string cubin;
  std::string symbol;     ///< The entry point's lowered name.
  std::string signature;  ///< Its parameter types, as "float*, int". Only for users' kernels.
  std::vector<std::uint32_t> parameter_sizes;
  Resources resources;
  bool waits = false;  ///< Whether the code waits for the previous grid, as dependent launch needs.
  CompilerId compiler;
  std::string log;

  // Only for users' kernels. A build by 0.1.0 has no list, and does not tell whether it syncs.
  std::optional<std::vector<ToolkitHeader>> toolkit_headers = {};
  bool syncs_grid = false;  ///< Whether the code needs a cooperative launch.
};

}  // namespace fusejit
