#include "jit/directives.hpp"

#include <algorithm>
#include <set>

#include "support/text.hpp"

namespace fusejit {
namespace {

/// A lexer that knows just enough to tell directives from comments and literals. `at_` always
/// rests past any backslash-newline, so spliced lines read as one.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text), at_(past_splices(0)) {}

  Directives run() && {
    while (at_ < text_.size()) {
      skip_blanks();
      if (take("#") || take("%:")) {
        directive();
      } else {
        rest_of_line(nullptr);
      }
    }
    // Before C++17, this trigraph is a #.
    if (const auto at = text_.find("?\?=include"); at != std::string_view::npos)
      found_.opaque.push_back(at);
    return std::move(found_);
  }

 private:
  std::size_t past_splices(std::size_t at) const {
    while (at < text_.size() && text_[at] == '\\') {
      const std::size_t next = text_.find_first_not_of(" \t\r", at + 1);
      if (next == std::string_view::npos || text_[next] != '\n') break;
      at = next + 1;
    }
    return at;
  }

  char peek() const { return at_ < text_.size() ? text_[at_] : '\n'; }
  void advance() { at_ = past_splices(std::min(at_ + 1, text_.size())); }

  bool take(std::string_view expected) {
    const std::size_t start = at_;
    for (const char c : expected) {
      if (peek() != c) {
        at_ = start;
        return false;
      }
      advance();
    }
    return true;
  }

  /// Skips spaces and comments, up to the end of the line.
  void skip_blanks() {
    while (true) {
      if (take("/*")) {
        while (at_ < text_.size() && !take("*/")) advance();
      } else if (take("//")) {
        while (peek() != '\n') advance();
      } else if (peek() == ' ' || peek() == '\t' || peek() == '\r' || peek() == '\f' ||
                 peek() == '\v') {
        advance();
      } else {
        return;
      }
    }
  }

  /// An identifier, or a number with its digit separators.
  std::string word() {
    std::string text;
    const bool number = is_digit(peek());
    for (; is_word_char(peek()) || (number && peek() == '\''); advance()) text += peek();
    return text;
  }

  void skip_literal() {
    const char quote = peek();
    for (advance(); peek() != quote && peek() != '\n'; advance()) {
      if (peek() == '\\') advance();
    }
    if (peek() == quote) advance();
  }

  void skip_raw_literal() {
    const std::size_t open = std::min(text_.find('(', at_), text_.size());
    const std::string close = ')' + std::string(text_.substr(at_ + 1, open - at_ - 1)) + '"';
    const std::size_t end = text_.find(close, open);
    at_ = end == std::string_view::npos ? text_.size() : past_splices(end + close.size());
  }

  void header_name(bool is_probe) {
    skip_blanks();
    const std::size_t begin = at_;
    const bool angled = peek() == '<';
    if (!angled && peek() != '"') {
      found_.opaque.push_back(begin);
      return;
    }
    std::string name;
    for (advance(); peek() != (angled ? '>' : '"'); advance()) {
      if (peek() == '\n') return;  // The compiler will complain.
      name += peek();
    }
    found_.includes.push_back({std::move(name), angled, begin, at_ + 1, is_probe});
    advance();
  }

  void directive() {
    skip_blanks();
    const std::size_t begin = at_;
    const std::string name = word();
    if (name == "include" || name == "import") header_name(false);
    if (name == "include_next" || name == "embed") found_.opaque.push_back(begin);
    if (name == "define") return macro();
    rest_of_line(name.starts_with("if") || name.starts_with("elif") ? &found_.conditions : nullptr);
  }

  void macro() {
    skip_blanks();
    const std::size_t begin = at_;
    Directives::Macro defined{{word(), begin}, {}};
    std::set<std::string> parameters;
    for (bool open = take("("); open && peek() != ')' && peek() != '\n';) {
      is_word_char(peek()) ? void(parameters.insert(word())) : advance();
    }
    rest_of_line(&defined.uses);
    std::erase_if(defined.uses, [&](const auto& use) { return parameters.contains(use.text); });
    found_.macros.push_back(std::move(defined));
  }

  /// Adds the line's identifiers to `names`, unless that is null.
  void rest_of_line(std::vector<Directives::Name>* names) {
    for (skip_blanks(); peek() != '\n'; skip_blanks()) {
      if (peek() == '"' || peek() == '\'') {
        skip_literal();
      } else if (is_word_char(peek())) {
        identifier(names);
      } else {
        advance();
      }
    }
    advance();
  }

  void identifier(std::vector<Directives::Name>* names) {
    const std::size_t begin = at_;
    std::string name = word();
    if (peek() == '"' &&
        (name == "R" || name == "LR" || name == "uR" || name == "UR" || name == "u8R")) {
      skip_raw_literal();
    } else if (name == "__has_include") {
      skip_blanks();
      if (take("(")) header_name(true);
    } else if (names != nullptr) {
      names->push_back({std::move(name), begin});
    }
  }

  std::string_view text_;
  std::size_t at_;
  Directives found_;
};

}  // namespace

Directives scan_directives(std::string_view text) { return Scanner(text).run(); }

}  // namespace fusejit
