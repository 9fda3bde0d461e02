#pragma once

#include <stdexcept>
#include <string>

#include "fusejit/export.hpp"

namespace fusejit {

/// Why a call failed.
enum class ErrorKind {
  invalid_argument,  ///< An argument, setting or manifest breaks a stated rule.
  compile,           ///< NVRTC rejected the source. The message holds its log.
  no_compiler,       ///< A compile was needed and no usable NVRTC was found.
  not_cached,        ///< A compile was needed and compiling is off.
  driver,            ///< The CUDA driver is missing or too old, or refused a call.
  io,                ///< A file could not be read or written.
  format,            ///< Stored data is damaged, or was written by a newer fusejit.
  communication,     ///< A rank is missing, out of reach or out of step.
};

/// The one exception type that fusejit throws.
class FUSEJIT_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace fusejit
