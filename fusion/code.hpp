/// What the printers of kernels share.
#pragma once

#include <algorithm>
#include <set>

#include <fmt/args.h>

#include "fusion/schedule.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace fusejit::fusion {

/// Lines of code, and the names that are in scope.
class Code {
 public:
  /// It starts within `depth` blocks.
  explicit Code(const Terms& terms, std::size_t depth = 0) : terms_(terms), scopes_(depth) {}

  void append(const std::string& lines) { text_ += lines; }

  template <class... Args>
  void line(fmt::format_string<const Args&...> format, const Args&... args) {
    const std::string text = formatted(format, args...);
    text_ +=
        std::string(text.empty() || text[0] == '#' ? 0 : 2 * scopes_.size(), ' ') + text + '\n';
  }

  template <class Inside>
  void block(const std::string& head, Inside inside) {
    line("{} {{", head);
    scopes_.emplace_back();
    inside();
    scopes_.pop_back();
    line("}}");
  }

  /// Declares what `roots` need: the values of the whole row, or else those that are shared or
  /// long.
  void declare(const std::vector<int>& roots, bool whole_row) {
    std::map<int, int> uses;
    const auto count = [&](const auto& self, int id) -> void {
      if (is_named(id) || uses[id]++ > 0) return;
      const Term& term = terms_[id];
      for (const int each : term.operands) {
        self(self, each);
        const bool crosses = term.loop >= 0 && terms_[each].loop < 0;
        if ((crosses || term.code == "{0} * {0}") && !is_named(each)) ++uses[each];
      }
    };
    for (const int root : roots) {
      count(count, root);
      if (whole_row && !is_named(root)) ++uses[root];
    }
    for (const auto& [id, times] : uses) {
      const Term& term = terms_[id];
      if (term.operands.empty() || (whole_row && term.loop >= 0) || term.load >= 0) continue;
      if (const std::string text = of(id); times > 1 || text.size() > 56) name(id, text);
    }
  }

  /// Declares a term as `text`.
  void name(int id, const std::string& text) {
    line("const {} v{} = {};", terms_[id].type, id, text);
    scopes_.back().insert(id);
  }

  std::string of(int id) const {
    if (is_named(id)) return formatted("v{}", id);
    const Term& term = terms_[id];
    fmt::dynamic_format_arg_store<fmt::format_context> operands;
    for (const int each : term.operands) {
      const bool encloses = is_infix(term) && is_infix(terms_[each]) && !is_named(each);
      operands.push_back(encloses ? '(' + of(each) + ')' : of(each));
    }
    return formatted_list(term.code, operands);
  }

  const std::string& text() const { return text_; }

 private:
  static bool is_infix(const Term& term) {
    return !term.operands.empty() && !term.code.ends_with(')') && !term.code.ends_with(']');
  }

  bool is_named(int id) const {
    return std::ranges::any_of(scopes_, [&](const auto& names) { return names.contains(id); });
  }

  const Terms& terms_;
  std::vector<std::set<int>> scopes_;
  std::string text_;
};

/// Declares row0, row1 and so on, for the tensors in `arguments`, and moves them to `row`.
void print_rows(Code& code, const Body& body, std::string_view row);

/// A prologue's stages, for one turn of a loop over `row`.
void print_prologue(Code& code, const TiledBody& prologue);

/// The statements of a kernel with products.
void print_products(Code& code, const TiledBody& kernel);

}  // namespace fusejit::fusion
