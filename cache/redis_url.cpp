#include "cache/redis_url.hpp"

#include <algorithm>

#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

void require(bool holds, const char* problem) {
  if (!holds) reject("{}; write it like redis://[user:password@]host:6379/0", problem);
}

/// Removes `separator`'s first place in `text` and all that follows, and returns what followed.
std::optional<std::string_view> cut_tail(std::string_view& text, char separator,
                                         std::size_t from = 0) {
  const std::size_t at = text.find(separator, from);
  if (at == std::string_view::npos) return std::nullopt;
  return std::exchange(text, text.substr(0, at)).substr(at + 1);
}

std::string unescaped(std::string_view text) {
  std::string plain;
  while (const auto rest = cut_tail(text, '%')) {
    const std::optional<std::string> byte = from_hex(lower(rest->substr(0, 2)));
    require(byte && byte->size() == 1, "a % in the user or the password must be written %25");
    plain.append(text).append(*byte);
    text = rest->substr(2);
  }
  return plain.append(text);
}

bool is_host(std::string_view text, std::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [&](char c) {
    return is_word_char(c) || punctuation.find(c) != std::string_view::npos;
  });
}

}  // namespace

RedisUrl RedisUrl::parse(std::string_view text) {
  text = trim(text);
  const std::size_t mark = text.find("://");
  const std::string scheme = mark == std::string_view::npos ? "" : lower(text.substr(0, mark));
  RedisUrl url;
  url.uses_tls = scheme == "rediss" || scheme == "valkeys";
  require(url.uses_tls || scheme == "redis" || scheme == "valkey",
          "it does not start with redis:// or rediss://");
  text.remove_prefix(mark + 3);
  require(!contains(text, "?"), "it takes no options, and a ? in a password must be written %3F");

  if (const std::size_t at = text.rfind('@'); at != std::string_view::npos) {
    std::string_view user = text.substr(0, at);
    url.password = unescaped(cut_tail(user, ':').value_or(""));
    url.user = unescaped(user);
    text.remove_prefix(at + 1);
  }
  if (const auto database = cut_tail(text, '/'); database && !database->empty()) {
    url.database = parse_number<int>(*database).value_or(-1);
    require(url.database >= 0, "the database is not a number");
  }
  const bool is_ipv6 = text.starts_with('[');
  if (const auto port = cut_tail(text, ':', is_ipv6 ? text.find(']') : 0)) {
    url.port = parse_number<int>(*port).value_or(0);
    require(url.port >= 1 && url.port <= 65535, "the port is not from 1 to 65535");
  }
  const bool is_closed = is_ipv6 && text.ends_with(']');
  url.host = is_closed ? text.substr(1, text.size() - 2) : text;
  // To OpenSSL, a name that starts with a dot stands for every name that ends so.
  require(is_host(url.host, is_closed ? ":." : "-.") && !url.host.starts_with('.'),
          "it has no valid host");
  return url;
}

std::string RedisUrl::name() const {
  return formatted("{}://{}:{}/{}", uses_tls ? "rediss" : "redis",
                   contains(host, ":") ? '[' + host + ']' : host, port, database);
}

}  // namespace fusejit
