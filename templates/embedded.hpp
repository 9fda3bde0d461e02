/// The files of this folder, compiled into the library by cmake/embed.cmake.
#pragma once

#include <span>
#include <string_view>

namespace fusejit {

struct EmbeddedFile {
  std::string_view name;
  std::string_view text;      ///< Followed by a null character.
  std::string_view digest;    ///< SHA-256 of the text, in hexadecimal.
  std::string_view includes;  ///< The names that it includes in quotes, separated by spaces.
};

/// The built-in kernels and their headers.
std::span<const EmbeddedFile> embedded_templates();

/// NVRTC prefers an in-memory header to a file of the same name, so a plain "limits" would take the
/// place of libcu++'s own. The C++ headers have this prefix, which users' includes are given.
inline constexpr std::string_view standard_prefix = "fusejit/";

/// The parts of the standard library that NVRTC lacks, for users' kernels.
std::span<const EmbeddedFile> embedded_standard_headers();

/// One digest over all of the standard headers.
std::string_view standard_headers_digest();

}  // namespace fusejit
