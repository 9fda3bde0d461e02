/// Snapshots a user's source and headers, so that the compiler reads the very bytes that were
/// hashed. Each header is read once and given a name without a location, and every #include of it
/// is rewritten to that name. NVRTC is never shown the user's folders.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "jit/program.hpp"

namespace fusejit {

inline constexpr std::uint64_t max_source_bytes = 64 << 20;

struct SourceTree {
  /// The source, then its headers. Given back as a string, and as in-memory headers in the virtual
  /// folder, they yield the same tree.
  std::vector<SourceFile> files;

  /// The names that the preprocessor has a use for, and what and where that is: macros, and what
  /// conditions test, directly or through macros.
  std::map<std::string, std::string> preprocessor_names;

  /// If an include cannot be followed: why. Nothing is rewritten then, and NVRTC must search
  /// `untracked_dirs` itself.
  std::string untracked;
  std::vector<std::string> untracked_dirs;
};

SourceTree read_source_tree(const Source& source, const KernelOptions& options);

/// Appends a file of templates/ and those that it includes, unless `files` has them.
void add_template(std::string_view name, std::vector<SourceFile>& files);

/// Whether NVRTC is handed a header of this name from memory.
bool is_standard_header(std::string_view name);

}  // namespace fusejit
