#include "jit/implicit_headers.hpp"

#include <algorithm>
#include <array>

#include "jit/directives.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

struct Part {
  std::string_view names, text;
};

constexpr std::array<Part, 11> parts{{
    {"INFINITY NAN HUGE_VAL HUGE_VALF M_E M_LOG2E M_LOG10E M_LN2 M_LN10 M_PI M_PI_2 M_PI_4 M_1_PI "
     "M_2_PI M_2_SQRTPI M_SQRT2 M_SQRT1_2",
     "#include <fusejit/cmath>\n"},
    {"M_Ef M_LOG2Ef M_LOG10Ef M_LN2f M_LN10f M_PIf M_PI_2f M_PI_4f M_1_PIf M_2_PIf M_2_SQRTPIf "
     "M_SQRT2f M_SQRT1_2f MAXFLOAT",
     R"(#include <fusejit/cmath>
#define M_Ef float(M_E)
#define M_LOG2Ef float(M_LOG2E)
#define M_LOG10Ef float(M_LOG10E)
#define M_LN2f float(M_LN2)
#define M_LN10f float(M_LN10)
#define M_PIf float(M_PI)
#define M_PI_2f float(M_PI_2)
#define M_PI_4f float(M_PI_4)
#define M_1_PIf float(M_1_PI)
#define M_2_PIf float(M_2_PI)
#define M_2_SQRTPIf float(M_2_SQRTPI)
#define M_SQRT2f float(M_SQRT2)
#define M_SQRT1_2f float(M_SQRT1_2)
#define MAXFLOAT 0x1.fffffep127f
)"},
    {"CHAR_BIT CHAR_MIN CHAR_MAX SCHAR_MIN SCHAR_MAX UCHAR_MAX SHRT_MIN SHRT_MAX USHRT_MAX INT_MIN "
     "INT_MAX UINT_MAX LONG_MIN LONG_MAX ULONG_MAX LLONG_MIN LLONG_MAX ULLONG_MAX",
     "#include <fusejit/climits>\n"},
    {"RAND_MAX EXIT_SUCCESS EXIT_FAILURE",
     "#define RAND_MAX 2147483647\n#define EXIT_SUCCESS 0\n#define EXIT_FAILURE 1\n"},
    {"FP_NAN FP_INFINITE FP_ZERO FP_SUBNORMAL FP_NORMAL float_t double_t",
     R"(enum { FP_NAN, FP_INFINITE, FP_ZERO, FP_SUBNORMAL, FP_NORMAL };
typedef float float_t;
typedef double double_t;
)"},
    {"CUDART_VERSION", R"(#pragma nv_diag_suppress 47  // The toolkit may define it again.
#define CUDART_VERSION (1000 * __CUDACC_VER_MAJOR__ + 10 * __CUDACC_VER_MINOR__)
)"},
    {"offsetof", "#include <fusejit/cstddef>\n"},
    {"int8_t int16_t int32_t int64_t", "#include <fusejit/cstdint>\n"},
    {"ushort uint ulong",
     "typedef unsigned short ushort;\ntypedef unsigned uint;\ntypedef unsigned long ulong;\n"},
    {"ssize_t SSIZE_MAX", "typedef long ssize_t;\n#define SSIZE_MAX 9223372036854775807L\n"},
    {"std", R"(#include <fusejit/algorithm>
#include <fusejit/cmath>
#include <fusejit/cstdlib>
#include <fusejit/limits>
#include <fusejit/utility>
)"},
}};

constexpr std::array<std::string_view, 4> predicates{"isfinite", "isinf", "isnan", "signbit"};

/// NVRTC's own give an int, and no overload can beat them. A macro also reaches the names that
/// other macros paste together. The pack ranks the integers' overload below any of the source's.
constexpr std::string_view predicate_text = R"(#ifndef NAME
#pragma nv_diag_suppress 47  // The source may define it again.
inline bool fusejit_NAME(float x) { return NAME(x); }
inline bool fusejit_NAME(double x) { return NAME(x); }
#pragma nv_diag_suppress 20208  // The device takes it for a double.
inline bool fusejit_NAME(long double x) { return NAME(double(x)); }
#pragma nv_diag_default 20208
template <class T, class... fusejit_None>
auto fusejit_NAME(T x, fusejit_None...) -> decltype(void(T(1) % 2), true) {
  return NAME(double(x));
}
#define NAME fusejit_NAME
#endif
)";

/// Whether the preprocessor could come upon `name`.
bool may_spell(const Program& program, std::string_view name) {
  const auto has_it = [&](std::string_view text) {
    return contains(text, name) || contains(text, "##");
  };
  return std::ranges::any_of(*program.files, has_it, &SourceFile::text) ||
         std::ranges::any_of(program.flags, has_it);
}

}  // namespace

ImplicitHeaders::ImplicitHeaders(const Program& program) {
  std::vector<std::string> defined;
  for (const SourceFile& file : *program.files) {
    const Directives directives = scan_directives(file.text);
    for (const auto& tested : directives.conditions) wanted_.insert(tested.text);
    for (const auto& macro : directives.macros) defined.push_back(macro.name.text);
  }
  for (const std::string_view name : predicates) {
    // A source that defines one only if it is not defined must find that it is not.
    const bool has_own = wanted_.contains(name) && std::ranges::count(defined, name) > 0;
    if (!has_own && may_spell(program, name))
      predicates_ += replace_all(predicate_text, "NAME", name);
  }
  for (const std::string& name : defined) wanted_.erase(name);
}

bool ImplicitHeaders::learn_from(std::string_view log) {
  const std::string before = text();
  for (const std::string& line : split(log, "\n")) {
    // As in: identifier "NAN" is undefined
    const std::vector<std::string> pieces = split(line, "\"");
    if (pieces.size() >= 3 && (pieces[2] == " is undefined" || pieces[2] == " has no member "))
      wanted_.insert(pieces[1]);
  }
  return text() != before;
}

std::string ImplicitHeaders::text() const {
  std::string text = predicates_;
  for (const Part& part : parts) {
    const auto is_wanted = [&](const std::string& name) { return wanted_.contains(name); };
    if (std::ranges::any_of(split(part.names, " "), is_wanted)) text += part.text;
  }
  return text;
}

}  // namespace fusejit
