#pragma once

#include <utility>

#include "fusejit/error.hpp"
#include "support/format.hpp"

namespace fusejit {

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind,
                                                 fmt::format_string<const Args&...> format,
                                                 const Args&... args) {
  throw Error(kind, formatted(format, args...));
}

/// Throws ErrorKind::invalid_argument. Say what was given and what is allowed.
template <class... Args>
[[noreturn]] void reject(fmt::format_string<const Args&...> format, const Args&... args) {
  fail(ErrorKind::invalid_argument, format, args...);
}

/// Runs `work`, and puts `place` in front of the message of any Error that it throws.
template <class Work>
decltype(auto) within(std::string_view place, Work&& work) {
  try {
    return std::forward<Work>(work)();
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", place, error.what());
  }
}

}  // namespace fusejit
