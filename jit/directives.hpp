/// Finds what a source asks of the preprocessor, without running it. Conditions are not evaluated,
/// so the result covers every branch.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace fusejit {

struct Directives {
  /// A header named by `#include` or `__has_include`.
  struct Include {
    std::string name;
    bool angled;
    std::size_t begin, end;  ///< The bytes that spell it, delimiters included.
    bool is_probe;           ///< It is `__has_include`'s.
  };
  struct Name {
    std::string text;
    std::size_t offset;
  };

  struct Macro {
    Name name;
    std::vector<Name> uses;  ///< The identifiers in its body, other than its own parameters.
  };

  std::vector<Include> includes;
  std::vector<Macro> macros;
  std::vector<Name> conditions;     ///< Identifiers tested by #if and its kin.
  std::vector<std::size_t> opaque;  ///< Where a file is read whose name is not spelled out.
};

Directives scan_directives(std::string_view text);

}  // namespace fusejit
