/// A connection to Redis or Valkey that expects nothing good of the other end.
///
/// hiredis writes and parses the protocol, but over our own socket. Its time limit would start anew
/// with every byte, and it would take a reply of any size.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cache/redis_url.hpp"
#include "fusejit/error.hpp"
#include "support/socket.hpp"

namespace fusejit {

using RedisCommand = std::vector<std::string>;

/// Asking it for what it does not hold throws ErrorKind::io.
struct RedisReply {
  bool is_nil() const { return std::holds_alternative<std::monostate>(value); }
  long long number() const;
  const std::string& text() const;
  const std::vector<RedisReply>& items() const;
  const RedisReply& operator[](std::size_t index) const;

  std::variant<std::monostate, long long, std::string, std::vector<RedisReply>> value;
};

/// An error in the server's own words.
struct RedisRefusal : Error {
  RedisRefusal(const std::string& message, bool is_about_one_key, bool is_about_writing)
      : Error(ErrorKind::io, message),
        is_about_one_key(is_about_one_key),
        is_about_writing(is_about_writing) {}

  bool is_about_one_key, is_about_writing;
};

class Redis {
 public:
  /// Of all the replies to one ask().
  static constexpr std::size_t max_reply_bytes = 64 << 20;

  /// Connects when it is first asked.
  Redis(RedisUrl url, std::chrono::milliseconds timeout)
      : url_(std::move(url)), timeout_(timeout) {}

  /// Sends the commands together, and gives a reply for each. The time limit is for all of it,
  /// connecting included. An error from the server throws ErrorKind::io too, in words that never
  /// hold the password. After that, do not ask again.
  std::vector<RedisReply> ask_all(const std::vector<RedisCommand>& commands);

  RedisReply ask(RedisCommand command) { return std::move(ask_all({std::move(command)})[0]); }

  /// How much longer its answers have taken, in all, than a tenth of the time limit each.
  std::chrono::nanoseconds lateness() const { return lateness_; }

 private:
  std::vector<RedisReply> exchange(const std::vector<RedisCommand>& commands, Deadline deadline);

  RedisUrl url_;
  std::chrono::milliseconds timeout_;
  std::chrono::nanoseconds lateness_{};
  std::optional<Socket> socket_;
};

}  // namespace fusejit
