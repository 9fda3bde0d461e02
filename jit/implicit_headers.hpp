/// What nvcc gives every source unasked, by way of cuda_runtime.h and the C library.
///
/// All of it would slow every compile, and clash with sources that were written for NVRTC and so
/// declare such names themselves. So a program gets only the parts that it turns out to need.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "jit/program.hpp"

namespace fusejit {

class ImplicitHeaders {
 public:
  /// Starts with what would otherwise differ without a word: the macros that the program's
  /// conditions test, and isnan and its kin.
  explicit ImplicitHeaders(const Program& program);

  /// Adds what a failed compile's log says is undefined. False if that adds nothing.
  bool learn_from(std::string_view log);

  /// To go ahead of the source.
  std::string text() const;

 private:
  std::set<std::string, std::less<>> wanted_;
  std::string predicates_;
};

}  // namespace fusejit
