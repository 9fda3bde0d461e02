#include "deploy/json_editor.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "support/format.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

/// Finds the values in a text that is known to be valid. nlohmann's parser does not tell where.
class SpanFinder {
 public:
  explicit SpanFinder(std::string_view text)
      : text_(text), at_(text.starts_with(utf8_mark) ? utf8_mark.size() : 0) {}

  JsonSpan value() {
    const char first = next();
    JsonSpan span;
    span.begin = at_++;
    if (first == '"') {
      while (text_.at(at_) != '"') at_ += text_[at_] == '\\' ? 2 : 1;
      ++at_;
    } else if (first == '[' || first == '{') {
      while (next() != (first == '[' ? ']' : '}'))
        span.children.push_back(first == '[' ? value() : member());
      ++at_;
    } else {
      at_ = text_.find_first_of(",]}/ \t\r\n", at_);
    }
    span.end = at_;
    return span;
  }

 private:
  JsonSpan member() {
    const JsonSpan key = value();
    JsonSpan span = value();
    span.key = nlohmann::json::parse(text_.substr(key.begin, key.end - key.begin));
    return span;
  }

  /// Passes over spaces, separators and comments.
  char next() {
    while (true) {
      at_ = text_.find_first_not_of(" \t\r\n,:", at_);
      if (text_.at(at_) != '/') return text_[at_];
      at_ =
          text_[at_ + 1] == '/' ? text_.find_first_of("\r\n", at_) : text_.find("*/", at_ + 2) + 2;
    }
  }

  std::string_view text_;
  std::size_t at_;
};

/// Each of `items` on a new line.
std::string indented_lines(const std::vector<std::string>& items, const std::string& indent) {
  return replace_all('\n' + join(items, ",\n"), "\n", '\n' + indent);
}

}  // namespace

std::string json_block(const std::vector<std::string>& items, const char* brackets) {
  if (items.empty()) return brackets;
  return formatted("{}{}\n{}", brackets[0], indented_lines(items, "  "), brackets[1]);
}

std::string json_member(std::string_view key, std::string_view value) {
  return formatted("{}: {}", nlohmann::json(key).dump(), value);
}

const JsonSpan* JsonSpan::find(std::string_view name) const {
  const auto member = std::ranges::find(children, name, &JsonSpan::key);
  return member != children.end() ? &*member : nullptr;
}

JsonEditor::JsonEditor(std::string_view text) : text_(text), root_(SpanFinder(text).value()) {}

std::string_view JsonEditor::text_of(const JsonSpan& span) const {
  return text_.substr(span.begin, span.end - span.begin);
}

std::vector<const JsonSpan*> JsonEditor::elements(const JsonSpan& span) const {
  if (!is_list(span)) return {&span};
  std::vector<const JsonSpan*> all;
  for (const JsonSpan& element : span.children) all.push_back(&element);
  return all;
}

void JsonEditor::add_elements(const JsonSpan& list, const std::vector<std::string>& elements) {
  if (elements.empty()) return;
  if (is_list(list)) return add_inside(list, elements);
  const std::string indent = indent_at(list.begin);
  insertions_.emplace_back(list.begin, "[");
  insertions_.emplace_back(list.end,
                           formatted(",{}\n{}]", indented_lines(elements, indent + "  "), indent));
}

void JsonEditor::add_members(const JsonSpan& object, const std::vector<std::string>& members) {
  if (!members.empty()) add_inside(object, members);
}

void JsonEditor::add_inside(const JsonSpan& span, const std::vector<std::string>& items) {
  const std::string outer = indent_at(span.begin);
  std::string inner = outer + "  ";
  if (!span.children.empty()) {
    const JsonSpan& last = span.children.back();
    insertions_.emplace_back(last.end, ",");
    if (contains(text_.substr(span.begin, last.begin - span.begin), "\n"))
      inner = indent_at(last.begin);
  }
  // After any comment on the last value, which then stays beside it.
  const std::size_t bracket = span.end - 1;
  const std::size_t at = text_.find_last_not_of(" \t\r\n", bracket - 1) + 1;
  const bool bracket_has_a_line = contains(text_.substr(at, bracket - at), "\n");
  insertions_.emplace_back(at,
                           indented_lines(items, inner) + (bracket_has_a_line ? "" : '\n' + outer));
}

std::string JsonEditor::indent_at(std::size_t at) const {
  const std::size_t line = text_.rfind('\n', at) + 1;
  return std::string(text_.substr(line, text_.find_first_not_of(" \t", line) - line));
}

std::string JsonEditor::edited() const {
  const std::string_view line_break = contains(text_, "\r\n") ? "\r\n" : "\n";
  auto in_order = insertions_;
  std::ranges::stable_sort(in_order, {}, [](const auto& insertion) { return insertion.first; });
  std::string text;
  std::size_t copied = 0;
  for (const auto& [at, added] : in_order) {
    text.append(text_.substr(copied, at - copied)).append(replace_all(added, "\n", line_break));
    copied = at;
  }
  return text.append(text_.substr(copied));
}

}  // namespace fusejit
