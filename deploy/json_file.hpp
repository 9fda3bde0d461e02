/// JSON as people save it, with errors that name the file, the line and the place.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "support/error.hpp"

namespace fusejit {

class JsonFile {
 public:
  static constexpr std::size_t max_depth = 16;
  static constexpr std::size_t max_values = 4'000'000;

  /// A value, and its place in the file: "ops[2].hidden".
  class Node {
   public:
    const nlohmann::json& json() const { return *json_; }
    bool has(const std::string& key) const { return json_->contains(key); }

    /// A member that must be there.
    Node operator[](const std::string& key) const;

    /// The members of what must be an object.
    std::vector<std::pair<std::string, Node>> members() const;

    /// The elements of a list. Anything else is a list of one.
    std::vector<Node> list() const;

    /// The elements of the member `key`; none if it is absent.
    std::vector<Node> list(const std::string& key) const;

    /// Throws for a key outside `known`, with the likely intended one.
    void allow_only(const std::vector<std::string>& known) const;

    /// A string, number or boolean, as text.
    std::string scalar() const;

    [[noreturn]] void refuse(std::string_view problem,
                             ErrorKind kind = ErrorKind::invalid_argument) const;

    /// Runs `work`, and puts this place in front of any error that it throws.
    template <class Work>
    decltype(auto) check(Work&& work) const {
      try {
        return std::forward<Work>(work)();
      } catch (const Error& error) {
        refuse(error.what());
      }
    }

   private:
    friend class JsonFile;
    Node(const JsonFile& file, const nlohmann::json& json, std::string path)
        : file_(&file), json_(&json), path_(std::move(path)) {}

    const JsonFile* file_;
    const nlohmann::json* json_;
    std::string path_;
  };

  enum class RepeatedKey : char { refused, last_wins };

  /// Takes comments, and UTF-8 or UTF-16 with a byte-order mark.
  JsonFile(std::string bytes, std::string name, RepeatedKey repeated = RepeatedKey::refused);

  Node root() const { return {*this, json_, ""}; }
  const std::string& name() const { return name_; }

 private:
  std::string name_;
  std::string text_;
  nlohmann::json json_;
};

}  // namespace fusejit
