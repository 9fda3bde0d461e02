#pragma once

#include <functional>

#include "cache/key.hpp"
#include "jit/program.hpp"

namespace fusejit {

/// A program, the architecture to build it for, and the key of that build.
struct Request {
  Request(Program program, Arch arch);

  /// "rms_norm dtype=bf16 ... for sm_90".
  std::string describe() const;

  Program program;
  Arch arch;
  Key key;
};

/// The program to use on an architecture. It is pure: warming and real calls cannot disagree.
using Planner = std::function<Program(Arch)>;

/// What this fusejit writes as Bundle::writer(): its version, and a digest of its device code.
std::string this_writer();

}  // namespace fusejit
