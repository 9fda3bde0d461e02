/// Reading what people type. Nothing here depends on the locale.
#pragma once

#include <charconv>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fusejit {

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_word_char(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

bool is_identifier(std::string_view text);
bool is_hex(std::string_view text);
bool is_utf8(std::string_view text);
bool contains(std::string_view text, std::string_view part);
std::string lower(std::string_view text);
std::string_view trim(std::string_view text);
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// `text` as one word of a command that a message suggests, quoted if a shell needs that.
std::string shell_word(const std::string& text);

/// The non-empty pieces of `text` between any of `separators`.
std::vector<std::string> split(std::string_view text, std::string_view separators);

/// The number that is the whole of `text`.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  if (error != std::errc{} || end != last) return std::nullopt;
  return value;
}

/// true, on, yes or 1, and their opposites.
bool parse_bool(std::string_view text);

/// "512M", "1.5 GiB" or "4096". Every unit is a power of 1024.
std::uint64_t parse_size(std::string_view text);
std::string format_size(std::uint64_t bytes);

/// "500ms", "90s", "12 hours" or "30d". Only 0 needs no unit.
std::chrono::milliseconds parse_duration(std::string_view text);

/// "30d", "1500ms": exactly, in the largest unit that fits.
std::string format_duration(std::chrono::milliseconds time);

/// The one of `known` that `given` is probably a misspelling of.
std::optional<std::string> likely_intended(std::string_view given,
                                           const std::vector<std::string>& known);

/// Throws "unknown `what` '`given`'", with the likely intended name and the known ones.
[[noreturn]] void reject_unknown(std::string_view what, std::string_view given,
                                 const std::vector<std::string>& known);

inline constexpr std::string_view utf8_mark = "\xEF\xBB\xBF";

/// A text file's bytes as UTF-8, without the byte-order mark. Reads UTF-16 that has one too.
/// Throws for a null character.
std::string decode_text(std::string bytes);

}  // namespace fusejit
