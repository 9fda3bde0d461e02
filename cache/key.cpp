#include "cache/key.hpp"

#include <algorithm>

#include "cache/bytes.hpp"
#include "support/text.hpp"

namespace fusejit {

Key::Key(std::vector<Field> fields) : fields_(std::move(fields)), id_(sha256(encode())) {}

std::string_view Key::operator[](std::string_view label) const {
  const auto field = std::ranges::find(fields_, label, &Field::label);
  return field == fields_.end() ? std::string_view() : field->value;
}

std::string Key::group(std::string_view group) const {
  const std::string prefix = std::string(group) + ' ';
  std::vector<std::string> words;
  for (const auto& [label, value] : fields_) {
    if (label.starts_with(prefix)) words.push_back(label.substr(prefix.size()) + '=' + value);
  }
  return join(words, " ");
}

std::string Key::describe() const {
  const std::string params = group("param");
  return formatted("{}{}{} for {}", (*this)["name"], params.empty() ? "" : " ", params,
                   (*this)["arch"]);
}

std::string Key::encode() const {
  ByteWriter out;
  for (const auto& [label, value] : fields_) out.string(label).string(value);
  return out.take();
}

Key Key::decode(std::string_view bytes) {
  std::vector<Field> fields;
  for (ByteReader in(bytes); !in.done();) {
    fields.push_back({std::string(in.string()), std::string(in.string())});
  }
  return Key(std::move(fields));
}

std::uint64_t compiler_tag(const CompilerId& compiler) {
  return checksum(
      formatted("{}.{} {} {}", compiler.major, compiler.minor, compiler.build, compiler.headers));
}

}  // namespace fusejit
