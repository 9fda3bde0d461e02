/// TORCH_CHECK and its kin.
#ifndef FUSEJIT_ATEN_ERROR_H
#define FUSEJIT_ATEN_ERROR_H

#include <exception>
#include <sstream>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <fusejit/aten/macros.h>
#include <fusejit/aten/object.h>

namespace fusejit::aten {

class Error : public std::exception {
 public:
  /// `type` names the built-in exception that Python will see.
  Error(const char* type, std::string text);
  /// Takes the exception that Python has raised.
  Error();
  Error(const Error&);
  ~Error() override;

  const char* what() const noexcept override { return text_.c_str(); }
  const char* what_without_backtrace() const noexcept { return what(); }
  const std::string& msg() const { return text_; }

  /// Makes it Python's current exception.
  void raise() const;

 private:
  python::Object exception_;
  std::string text_;
};

template <class T>
std::ostream& operator<<(std::ostream& out, const std::vector<T>& values) {
  for (std::size_t i = 0; i < values.size(); ++i) out << (i == 0 ? "" : " ") << values[i];
  return out;
}

std::string str();
std::string str(const char* text);

template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Throws `text`, or `otherwise` if that is empty.
[[noreturn]] void throw_error(const char* type, const std::string& text,
                              const char* otherwise = "");

struct Failure {
  [[noreturn]] void operator&(std::ostream& text) const;
};

void emit_warning(const std::string& text);

}  // namespace fusejit::aten

#define FUSEJIT_CHECK(type, condition, ...)                                             \
  if (!static_cast<bool>(condition)) {                                                  \
    ::fusejit::aten::throw_error(type, ::fusejit::aten::str(__VA_ARGS__),               \
                                 "Expected " #condition " to be true, but got false."); \
  }

#define TORCH_CHECK(condition, ...) FUSEJIT_CHECK("RuntimeError", condition, __VA_ARGS__)
#define TORCH_CHECK_INDEX(condition, ...) FUSEJIT_CHECK("IndexError", condition, __VA_ARGS__)
#define TORCH_CHECK_VALUE(condition, ...) FUSEJIT_CHECK("ValueError", condition, __VA_ARGS__)
#define TORCH_CHECK_TYPE(condition, ...) FUSEJIT_CHECK("TypeError", condition, __VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED(condition, ...) \
  FUSEJIT_CHECK("NotImplementedError", condition, __VA_ARGS__)
#define TORCH_INTERNAL_ASSERT(...) TORCH_CHECK(__VA_ARGS__)
#define AT_ASSERT(...)       \
  do {                       \
    TORCH_CHECK(__VA_ARGS__) \
  } while (false)
#define AT_ASSERTM(...) AT_ASSERT(__VA_ARGS__)
#define AT_ERROR(...) AT_ASSERT(false, __VA_ARGS__)

// More can be added to the message with <<.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FUSEJIT_COMPARE(a, op, b)                                        \
  ((a)op(b)) ? void()                                                    \
             : ::fusejit::aten::Failure() &                              \
                   std::ostringstream().flush() << ::fusejit::aten::str( \
                       "Check failed: " #a " " #op " " #b " (", (a), " vs. ", (b), "). ")
// NOLINTEND(bugprone-macro-parentheses)
#define TORCH_CHECK_EQ(a, b) FUSEJIT_COMPARE(a, ==, b)
#define TORCH_CHECK_NE(a, b) FUSEJIT_COMPARE(a, !=, b)
#define TORCH_CHECK_LT(a, b) FUSEJIT_COMPARE(a, <, b)
#define TORCH_CHECK_LE(a, b) FUSEJIT_COMPARE(a, <=, b)
#define TORCH_CHECK_GT(a, b) FUSEJIT_COMPARE(a, >, b)
#define TORCH_CHECK_GE(a, b) FUSEJIT_COMPARE(a, >=, b)

#define TORCH_WARN(...) ::fusejit::aten::emit_warning(::fusejit::aten::str(__VA_ARGS__));
#define TORCH_WARN_ONCE(...)                                                 \
  [[maybe_unused]] static const bool FUSEJIT_JOIN(warned_, __LINE__) = [&] { \
    TORCH_WARN(__VA_ARGS__)                                                  \
    return true;                                                             \
  }()
#define FUSEJIT_JOIN(a, b) FUSEJIT_PASTE(a, b)
#define FUSEJIT_PASTE(a, b) a##b

#endif
