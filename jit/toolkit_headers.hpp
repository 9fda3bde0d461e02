/// The headers that NVRTC reads for itself, from the toolkit's folders.
///
/// They are no part of a kernel's id, since a cubin must also serve machines that have another
/// toolkit, or none. But anyone may edit them, or keep their own among them, so each build lists
/// those that it could reach.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "jit/program.hpp"
#include "jit/toolchain.hpp"

namespace fusejit {

/// The headers that the program itself leaves for NVRTC to find.
std::set<std::string> toolkit_includes_of(const Program& program);

/// Follows those through the toolkit, in every branch of the preprocessor.
std::vector<ToolkitHeader> toolkit_headers_of(const Program& program, const Toolchain& toolchain);

/// Whether the toolkit now has other contents for any of them. One that it lacks does not count,
/// since NVIDIA's wheels bring only a part.
bool have_changed(const std::vector<ToolkitHeader>& headers, const Toolchain& toolchain);

}  // namespace fusejit
