/// The library's private logger. It writes to standard error, at the level in FUSEJIT_LOG.
#pragma once

#include <string_view>

#include "support/format.hpp"

namespace fusejit::log {

enum class Level { debug, info, warn, off };

bool enabled(Level level);
void write(Level level, std::string_view message);

template <class... Args>
void debug(fmt::format_string<const Args&...> format, const Args&... args) {
  if (enabled(Level::debug)) write(Level::debug, formatted(format, args...));
}

template <class... Args>
void info(fmt::format_string<const Args&...> format, const Args&... args) {
  if (enabled(Level::info)) write(Level::info, formatted(format, args...));
}

template <class... Args>
void warn(fmt::format_string<const Args&...> format, const Args&... args) {
  if (enabled(Level::warn)) write(Level::warn, formatted(format, args...));
}

}  // namespace fusejit::log
