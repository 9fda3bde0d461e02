#include "support/text.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/ConvertUTF.h>

#include "support/error.hpp"

namespace fusejit {

bool is_identifier(std::string_view text) {
  return !text.empty() && !is_digit(text[0]) && std::ranges::all_of(text, is_word_char);
}

bool is_hex(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_utf8(std::string_view text) {
  const auto* begin = reinterpret_cast<const llvm::UTF8*>(text.data());
  return llvm::isLegalUTF8String(&begin, begin + text.size()) != 0;
}

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::string lower(std::string_view text) { return llvm::StringRef(text).lower(); }

std::string_view trim(std::string_view text) { return llvm::StringRef(text).trim(); }

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string out;
  for (auto at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    out.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return out.append(text);
}

std::string shell_word(const std::string& text) {
  const auto plain = [](char c) { return is_word_char(c) || c == '/' || c == '.' || c == '-'; };
  return std::ranges::all_of(text, plain) ? text : '\'' + replace_all(text, "'", R"('\'')") + '\'';
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (&part != parts.data()) text += separator;
    text += part;
  }
  return text;
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  for (auto begin = text.find_first_not_of(separators); begin != std::string_view::npos;) {
    const auto end = text.find_first_of(separators, begin);
    pieces.emplace_back(text.substr(begin, end - begin));
    begin = text.find_first_not_of(separators, end);
  }
  return pieces;
}

bool parse_bool(std::string_view text) {
  const std::string word = lower(trim(text));
  if (word == "true" || word == "on" || word == "yes" || word == "1") return true;
  if (word == "false" || word == "off" || word == "no" || word == "0") return false;
  reject("'{}' is neither true (on, yes, 1) nor false (off, no, 0)", text);
}

std::uint64_t parse_size(std::string_view text) {
  const std::string spelled = lower(trim(text));
  const auto digits = std::min(spelled.find_first_not_of("0123456789."), spelled.size());
  const auto number = parse_number<double>(spelled.substr(0, digits));
  const std::string_view unit = trim(std::string_view(spelled).substr(digits));

  double scale = 1;
  for (const std::string prefix : {"", "k", "m", "g", "t"}) {
    const bool matches = unit == prefix || unit == prefix + "b" ||
                         (!prefix.empty() && (unit == prefix + "i" || unit == prefix + "ib"));
    if (matches && number && *number * scale < 0x1p63) {
      return static_cast<std::uint64_t>(std::ceil(*number * scale));
    }
    scale *= 1024;
  }
  reject("'{}' is not a size; write one like 4096, 512M or 1.5GiB", text);
}

std::string format_size(std::uint64_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < units.size(); ++unit) value /= 1024;
  return formatted("{:.{}f} {}", value, unit == 0 ? 0 : 1, units[unit]);
}

std::chrono::milliseconds parse_duration(std::string_view text) {
  const std::string_view spelled = trim(text);  // Case is kept: 6M is more likely months.
  const auto digits = std::min(spelled.find_first_not_of("0123456789."), spelled.size());
  const auto number = parse_number<double>(spelled.substr(0, digits));
  const std::string_view unit = trim(spelled.substr(digits));
  using Unit = std::pair<std::string_view, double>;
  for (const auto& [name, scale] : {Unit{"seconds", 1e3},
                                    {"minutes", 60e3},
                                    {"hours", 3600e3},
                                    {"days", 86400e3},
                                    {"weeks", 604800e3},
                                    {"ms", 1}}) {
    if (number && (!unit.empty() || *number == 0) && name.starts_with(unit) &&
        *number * scale < 0x1p42)
      return std::chrono::milliseconds(static_cast<std::int64_t>(std::ceil(*number * scale)));
  }
  reject("'{}' is not a length of time; write one like 500ms, 90s, 45m, 12h, 30d or 2w", text);
}

std::string format_duration(std::chrono::milliseconds time) {
  if (time.count() == 0) return "0";
  for (const auto& [unit, size] :
       {std::pair{'d', 86'400'000}, {'h', 3'600'000}, {'m', 60'000}, {'s', 1000}}) {
    if (time.count() % size == 0) return formatted("{}{}", time.count() / size, unit);
  }
  return formatted("{}ms", time.count());
}

std::optional<std::string> likely_intended(std::string_view given,
                                           const std::vector<std::string>& known) {
  const std::string folded = lower(given.substr(0, 80));
  const auto distance = [&](const std::string& candidate) {
    const std::string name = lower(candidate);
    const bool abbreviates = std::min(folded.size(), name.size()) >= 3 &&
                             (contains(folded, name) || contains(name, folded));
    const unsigned edits = llvm::StringRef(folded).edit_distance(name);
    return std::pair(abbreviates ? std::min(edits, 2U) : edits, edits);
  };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (nearest == known.end() || distance(*nearest).first > 2 + folded.size() / 8)
    return std::nullopt;
  return *nearest;
}

void reject_unknown(std::string_view what, std::string_view given,
                    const std::vector<std::string>& known) {
  const auto likely = likely_intended(given, known);
  reject("unknown {} '{}'{} Choose from: {}", what, given.substr(0, 80),
         likely ? formatted("; did you mean '{}'?", *likely) : ".", join(known, ", "));
}

std::string decode_text(std::string bytes) {
  const llvm::ArrayRef<char> raw(bytes.data(), bytes.size());
  if (llvm::hasUTF16ByteOrderMark(raw)) {
    std::string converted;
    if (!llvm::convertUTF16ToUTF8String(raw, converted)) {
      reject("the text starts as UTF-16 but is not valid UTF-16; save it as UTF-8");
    }
    bytes = std::move(converted);
  }
  if (contains(bytes, {"\0", 1})) {
    reject(
        "it holds a null character, as UTF-32 does, and UTF-16 without a byte-order mark; save it "
        "as UTF-8");
  }
  if (bytes.starts_with(utf8_mark)) bytes.erase(0, utf8_mark.size());
  return bytes;
}

}  // namespace fusejit
