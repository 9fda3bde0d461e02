#pragma once

#include <string>

#include <fmt/core.h>

namespace fusejit {

/// Out of line, so that fmt's machinery is compiled once and not in every file.
std::string formatted_list(fmt::string_view format, fmt::format_args args);

/// fmt::format.
template <class... Args>
std::string formatted(fmt::format_string<const Args&...> format, const Args&... args) {
  return formatted_list(format, fmt::make_format_args(args...));
}

}  // namespace fusejit
