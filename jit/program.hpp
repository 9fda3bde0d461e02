#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "fusejit/source.hpp"
#include "support/arch.hpp"

namespace fusejit {

/// The folder that a user's files appear to be in. It cannot exist, so NVRTC finds nothing beside
/// them, and never falls back on the working directory.
inline constexpr std::string_view virtual_folder = "/dev/null/fusejit/";

/// What the generated declarations are called in the compiler's messages.
inline constexpr std::string_view preamble_name = "(parameters)";

struct SourceFile {
  std::string name;  ///< Without a location: the same wherever the file was found.
  std::string text;
  std::string digest;       ///< SHA-256 of the text, in hexadecimal.
  std::string origin = {};  ///< What messages call the file, if not `name`.
  std::string path = {};    ///< Where it was read from, if it is a file.
};

/// One specialization of a kernel: all that the compiler will read, save the toolkit's headers.
struct Program {
  std::string name;  ///< The op, or the user's entry point.
  bool builtin = false;
  bool from_graph = false;  ///< A fused function, whose name means nothing to another process.
  std::shared_ptr<const std::vector<SourceFile>> files;  ///< The source, then its headers.
  std::string entry;
  Params params;   ///< What the caller chose.
  Params variant;  ///< What the op chose.
  std::vector<std::string> flags;
  bool arch_specific = false;

  /// Why `files` may not be all that the compiler reads. Such a program is never cached.
  std::string untracked;
  std::vector<std::string> untracked_dirs;

  /// The architecture to compile for, to run on `arch`.
  Arch target(Arch arch) const { return {arch.number, arch_specific && arch.number >= 90}; }

  /// The generated declarations that precede the source.
  std::string preamble() const;

  /// "rms_norm dtype=bf16 hidden=4096 ...".
  std::string describe() const;
};

/// An instance of the template `kernel<Spec>` in templates/`file`.cuh. Both lists of constants
/// become members of Spec. A string among them names a type of the template's.
Program builtin_program(std::string_view op, std::string_view file, std::string_view kernel,
                        Params params, Params variant);

/// Makes a built-in's kernel the one in a source that fusejit wrote, which includes its template.
/// No product in it fuses with a sum unless it says so.
Program with_generated_source(Program program, std::string source);

/// A user's kernel that has been checked and whose headers have been read.
class UserKernel {
 public:
  UserKernel(const Source& source, std::string_view entry, const KernelOptions& options);

  Program specialize(Params params) const;

 private:
  Program program_;
  std::map<std::string, std::string> preprocessor_names_;
};

inline Program user_program(const Source& source, std::string_view entry, Params params,
                            const KernelOptions& options) {
  return UserKernel(source, entry, options).specialize(std::move(params));
}

}  // namespace fusejit
