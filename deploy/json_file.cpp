#include "deploy/json_file.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <sstream>

#include "support/text.hpp"

namespace fusejit {
namespace {

using Json = nlohmann::json;

std::string member_path(const std::string& parent, const std::string& key) {
  return parent.empty() ? key : parent + '.' + key;
}

std::string element_path(const std::string& parent, std::size_t index) {
  return formatted("{}[{}]", parent, index);
}

/// Walks a text without building anything. It enforces the limits, and finds a path's line.
class Walk : public nlohmann::json_sax<Json> {
 public:
  Walk(const std::string& text, std::optional<std::string> wanted,
       JsonFile::RepeatedKey repeated = JsonFile::RepeatedKey::last_wins)
      : text_(text), stream_(text), wanted_(std::move(wanted)), repeated_(repeated) {
    Json::sax_parse(stream_, this, Json::input_format_t::json, true, /*ignore_comments=*/true);
  }

  /// Where it stopped, and why if that was for a fault.
  std::size_t line = 1;
  std::string problem;

  bool null() override { return value(); }
  bool boolean(bool /*value*/) override { return value(); }
  bool number_integer(number_integer_t /*value*/) override { return value(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return value(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return value(); }
  bool string(string_t& /*value*/) override { return value(); }
  bool binary(binary_t& /*value*/) override { return value(); }
  bool start_object(std::size_t /*size*/) override { return open(false); }
  bool start_array(std::size_t /*size*/) override { return open(true); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    levels_.back().key = name;
    return repeated_ == JsonFile::RepeatedKey::last_wins ||
           levels_.back().seen.insert(name).second ||
           stop(formatted("the key \"{}\" is given twice", name));
  }

  bool parse_error(std::size_t /*at*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string message = error.what();  // "[id] parse error at line 1, column 2: why"
    const auto column = message.find("column ");
    const bool closes_early =
        contains(message, "unexpected '}'") || contains(message, "unexpected ']'");
    return stop(message.substr(column != std::string::npos ? column : message.find("] ") + 2, 300) +
                (closes_early ? ". Is there a comma too many?" : ""));
  }

 private:
  struct Level {
    bool is_list;
    std::size_t count = 0;
    std::string key = {};
    std::set<std::string> seen = {};
  };

  std::string path() const {
    std::string path;
    for (const Level& level : levels_) {
      path = level.is_list ? element_path(path, level.count - 1) : member_path(path, level.key);
    }
    return path;
  }

  bool value() {
    if (!levels_.empty()) ++levels_.back().count;
    if (++values_ > JsonFile::max_values)
      return stop(formatted("it holds over {} values", JsonFile::max_values));
    return !wanted_ || path() != *wanted_ || stop("");
  }

  bool open(bool is_list) {
    if (!value()) return false;
    levels_.push_back({is_list});
    return levels_.size() <= JsonFile::max_depth ||
           stop(formatted("it nests over {} levels deep", JsonFile::max_depth));
  }

  bool close() {
    levels_.pop_back();
    return true;
  }

  bool stop(std::string why) {
    // The parser may have read one character past the token, and that may be a line break.
    const std::streamoff read = stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    line += static_cast<std::size_t>(
        std::count(text_.begin(), text_.begin() + std::max<std::streamoff>(read - 1, 0), '\n'));
    problem = std::move(why);
    return false;
  }

  const std::string& text_;
  std::istringstream stream_;
  std::optional<std::string> wanted_;
  JsonFile::RepeatedKey repeated_;
  std::vector<Level> levels_;
  std::size_t values_ = 0;
};

}  // namespace

JsonFile::JsonFile(std::string bytes, std::string name, RepeatedKey repeated)
    : name_(std::move(name)), text_(within(name_, [&] { return decode_text(std::move(bytes)); })) {
  if (const Walk walk(text_, std::nullopt, repeated); !walk.problem.empty()) {
    reject("{}:{}: {}", name_, walk.line, walk.problem);
  }
  json_ = Json::parse(text_, nullptr, true, /*ignore_comments=*/true);
}

void JsonFile::Node::refuse(std::string_view problem, ErrorKind kind) const {
  fail(kind, "{}:{}: {}{}", file_->name_, Walk(file_->text_, path_).line,
       path_.empty() ? "" : path_ + ": ", problem);
}

JsonFile::Node JsonFile::Node::operator[](const std::string& key) const {
  if (!json_->is_object()) refuse(formatted("expected an object with \"{}\"", key));
  if (!has(key)) refuse(formatted("\"{}\" is missing", key));
  return {*file_, json_->at(key), member_path(path_, key)};
}

std::vector<std::pair<std::string, JsonFile::Node>> JsonFile::Node::members() const {
  if (!json_->is_object()) refuse(formatted("expected an object, not this {}", json_->type_name()));
  std::vector<std::pair<std::string, Node>> members;
  for (const auto& member : json_->items())
    members.emplace_back(member.key(), (*this)[member.key()]);
  return members;
}

std::vector<JsonFile::Node> JsonFile::Node::list() const {
  if (!json_->is_array()) return {*this};
  std::vector<Node> elements;
  for (const Json& element : *json_)
    elements.push_back({*file_, element, element_path(path_, elements.size())});
  return elements;
}

std::vector<JsonFile::Node> JsonFile::Node::list(const std::string& key) const {
  return has(key) ? (*this)[key].list() : std::vector<Node>();
}

void JsonFile::Node::allow_only(const std::vector<std::string>& known) const {
  for (const auto& member : members()) {
    if (std::ranges::count(known, member.first) > 0) continue;
    member.second.check([&] { reject_unknown("key", member.first, known); });
  }
}

std::string JsonFile::Node::scalar() const {
  if (json_->is_string()) return json_->get<std::string>();
  if (json_->is_number() || json_->is_boolean()) return json_->dump();
  refuse(formatted("expected a string, number or boolean, not this {}", json_->type_name()));
}

}  // namespace fusejit
