/// Adds to a JSON text and leaves the rest as it was written, comments and layout included.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fusejit {

/// Where a value lies in its text.
struct JsonSpan {
  /// The member of an object, or null.
  const JsonSpan* find(std::string_view name) const;

  std::size_t begin = 0;
  std::size_t end = 0;
  std::string key;  ///< If it is a member.
  std::vector<JsonSpan> children;
};

class JsonEditor {
 public:
  /// `text` must be an object or a list that JsonFile accepts, in UTF-8, and must outlive this.
  explicit JsonEditor(std::string_view text);

  const JsonSpan& root() const { return root_; }
  std::string_view text_of(const JsonSpan& span) const;
  bool is_list(const JsonSpan& span) const { return text_[span.begin] == '['; }

  /// The elements of a list. Anything else is a list of one.
  std::vector<const JsonSpan*> elements(const JsonSpan& span) const;

  /// Each of these may be called once for a span. Adding to what is not a list makes it one.
  void add_elements(const JsonSpan& list, const std::vector<std::string>& elements);
  void add_members(const JsonSpan& object, const std::vector<std::string>& members);

  std::string edited() const;

 private:
  void add_inside(const JsonSpan& span, const std::vector<std::string>& items);
  std::string indent_at(std::size_t at) const;

  std::string_view text_;
  JsonSpan root_;
  std::vector<std::pair<std::size_t, std::string>> insertions_;
};

/// `items` between brackets, one to a line.
std::string json_block(const std::vector<std::string>& items, const char* brackets);

/// An item for an object. `value` is JSON already.
std::string json_member(std::string_view key, std::string_view value);

}  // namespace fusejit
