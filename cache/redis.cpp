#include "cache/redis.hpp"

#include <algorithm>
#include <memory>
#include <optional>

#include <hiredis/hiredis.h>

#include "cache/tls.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

[[noreturn]] void fail_nonsense() { fail(ErrorKind::io, "its answer makes no sense"); }

template <class Wanted>
const Wanted& expect(const RedisReply& reply) {
  const Wanted* value = std::get_if<Wanted>(&reply.value);
  if (value == nullptr) fail_nonsense();
  return *value;
}

std::string encode(const RedisCommand& command) {
  std::vector<const char*> words;
  std::vector<std::size_t> sizes;
  for (const std::string& word : command) {
    words.push_back(word.data());
    sizes.push_back(word.size());
  }
  char* text = nullptr;
  const auto size =
      redisFormatCommandArgv(&text, static_cast<int>(words.size()), words.data(), sizes.data());
  if (size < 0) throw std::bad_alloc();
  const std::unique_ptr<char, void (*)(char*)> owner(text, redisFreeCommand);
  return {text, static_cast<std::size_t>(size)};
}

/// hiredis's parser, with limits on arrays: it allocates all the items that a header announces.
class Parser {
 public:
  Parser() : reader_(redisReaderCreate(), redisReaderFree) {
    if (reader_ == nullptr) throw std::bad_alloc();
    defaults_ = std::exchange(reader_->fn, &limited_);
    limited_ = *defaults_;
    reader_->privdata = this;
    limited_.createArray = [](const redisReadTask* task, auto count) -> void* {
      auto& self = *static_cast<Parser*>(task->privdata);
      self.items_ += static_cast<std::size_t>(count);
      const bool is_deep = task->parent != nullptr && task->parent->parent != nullptr;
      return is_deep || self.items_ > max_items ? nullptr
                                                : self.defaults_->createArray(task, count);
    };
  }
  Parser(const Parser&) = delete;
  Parser& operator=(const Parser&) = delete;

  void feed(std::string_view bytes) {
    bytes_ += bytes.size();
    if (bytes_ > Redis::max_reply_bytes)
      fail(ErrorKind::io, "its answer is over {}", format_size(Redis::max_reply_bytes));
    if (redisReaderFeed(reader_.get(), bytes.data(), bytes.size()) != REDIS_OK) fail_nonsense();
  }

  /// Null until a whole reply has been fed.
  std::unique_ptr<redisReply, void (*)(void*)> next() {
    void* reply = nullptr;
    if (redisReaderGetReply(reader_.get(), &reply) != REDIS_OK) fail_nonsense();
    return {static_cast<redisReply*>(reply), freeReplyObject};
  }

 private:
  static constexpr std::size_t max_items = 100'000;

  redisReplyObjectFunctions limited_{};  // The reader uses it until it is freed.
  std::unique_ptr<redisReader, void (*)(redisReader*)> reader_;
  redisReplyObjectFunctions* defaults_;
  std::size_t bytes_ = 0, items_ = 0;
};

RedisReply convert(const redisReply& reply) {
  switch (reply.type) {
    case REDIS_REPLY_NIL:
      return {};
    case REDIS_REPLY_INTEGER:
      return {reply.integer};
    case REDIS_REPLY_STRING:
    case REDIS_REPLY_STATUS:
      return {std::string(reply.str, reply.len)};
    case REDIS_REPLY_ARRAY: {
      std::vector<RedisReply> items;
      for (const redisReply* item : std::span(reply.element, reply.elements))
        items.push_back(convert(*item));
      return {std::move(items)};
    }
    default:
      fail_nonsense();
  }
}

/// A server may quote a command's arguments, whole or in part, so its words about AUTH are dropped.
[[noreturn]] void fail_refused(const RedisCommand& command, std::string_view why,
                               const std::string& password) {
  if (command[0] == "AUTH") {
    fail(ErrorKind::io, "it refused the user{}",
         password.empty()
             ? "; if that is a password, write a colon before it, as in redis://:password@host"
             : " or the password");
  }
  std::string words = password.empty() ? std::string(why) : replace_all(why, password, "***");
  std::ranges::replace_if(words, [](char c) { return c < ' ' || c > '~'; }, '?');
  const std::string& name = command[0];
  const bool writes = name == "SET" || name == "HSET" || name == "PEXPIRE" || name == "DEL";
  throw RedisRefusal(formatted("it refused {}: {}", name, words.substr(0, 200)),
                     why.starts_with("WRONGTYPE"), writes);
}

}  // namespace

long long RedisReply::number() const { return expect<long long>(*this); }

const std::string& RedisReply::text() const { return expect<std::string>(*this); }

const std::vector<RedisReply>& RedisReply::items() const {
  return expect<std::vector<RedisReply>>(*this);
}

const RedisReply& RedisReply::operator[](std::size_t index) const {
  if (index >= items().size()) fail_nonsense();
  return items()[index];
}

std::vector<RedisReply> Redis::ask_all(const std::vector<RedisCommand>& commands) {
  std::optional<TlsClient> tls;  // Loading it is not held against the server.
  if (!channel_ && url_.uses_tls) tls.emplace(ca_file_);
  const Deadline start = Deadline::clock::now(), deadline = start + timeout_;
  if (!channel_) {
    auto plain = connect_tcp(url_.host, url_.port, deadline);
    channel_ = tls ? tls->secure(std::move(plain), url_.host, deadline) : std::move(plain);
    log_in(deadline);
  }
  std::vector<RedisReply> replies = exchange(commands, deadline);
  lateness_ += Deadline::clock::now() - start - std::chrono::nanoseconds(timeout_) / 10;
  return replies;
}

/// These go on their own: if one fails, a command sent with it would run in the wrong place.
void Redis::log_in(Deadline deadline) {
  std::vector<RedisCommand> greeting;
  if (!url_.user.empty()) {
    greeting.push_back({"AUTH", url_.user, url_.password});
  } else if (!url_.password.empty()) {
    greeting.push_back({"AUTH", url_.password});
  }
  if (url_.database != 0) greeting.push_back({"SELECT", std::to_string(url_.database)});
  for (const RedisReply& reply : exchange(greeting, deadline)) {
    if (reply.text() != "OK") fail_nonsense();
  }
}

std::vector<RedisReply> Redis::exchange(const std::vector<RedisCommand>& commands,
                                        Deadline deadline) {
  std::string bytes;
  for (const RedisCommand& command : commands) bytes += encode(command);
  if (!bytes.empty()) channel_->send(bytes, deadline);

  Parser parser;
  std::vector<char> buffer(64 << 10);
  std::vector<RedisReply> replies;
  while (replies.size() < commands.size()) {
    const auto reply = parser.next();
    if (reply == nullptr) {
      parser.feed(channel_->receive(buffer, deadline));
    } else if (reply->type == REDIS_REPLY_ERROR) {
      fail_refused(commands[replies.size()], {reply->str, reply->len}, url_.password);
    } else {
      replies.push_back(convert(*reply));
    }
  }
  return replies;
}

}  // namespace fusejit
