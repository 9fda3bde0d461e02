/// A connection to Redis or Valkey that expects nothing good of the other end.
///
/// hiredis writes and parses the protocol, but does not connect. Its time limit would start anew
/// with every byte, it would take a reply of any size, and before 1.0 it has no TLS.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "cache/redis_url.hpp"
#include "cache/tcp.hpp"
#include "fusejit/error.hpp"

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

  /// Connects when it is first asked. `ca_file` is as for a TlsClient.
  Redis(RedisUrl url, std::chrono::milliseconds timeout, std::filesystem::path ca_file = {})
      : url_(std::move(url)), timeout_(timeout), ca_file_(std::move(ca_file)) {}

  /// Sends the commands together, and gives a reply for each. The time limit is for all of it,
  /// connecting included. An error from the server throws ErrorKind::io too, in words that never
  /// hold the password. After that, do not ask again.
  std::vector<RedisReply> ask_all(const std::vector<RedisCommand>& commands);

  RedisReply ask(RedisCommand command) { return std::move(ask_all({std::move(command)})[0]); }

  /// How much longer its answers have taken, in all, than a tenth of the time limit each.
  std::chrono::nanoseconds lateness() const { return lateness_; }

 private:
  void log_in(Deadline deadline);
  std::vector<RedisReply> exchange(const std::vector<RedisCommand>& commands, Deadline deadline);

  RedisUrl url_;
  std::chrono::milliseconds timeout_;
  std::filesystem::path ca_file_;
  std::chrono::nanoseconds lateness_{};
  std::unique_ptr<Channel> channel_;
};

}  // namespace fusejit
