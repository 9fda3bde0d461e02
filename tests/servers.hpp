/// Servers on loopback, for the tests of the remote cache.
#pragma once

#include <thread>

#include "cache/redis.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {

/// A loopback port that stays this test's. It refuses connections until something listens on it.
class Port {
 public:
  Port();
  ~Port();
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;

  int number() const { return number_; }
  int descriptor() const { return descriptor_; }

  /// `login` is empty, or ends in '@'.
  std::string url(const std::string& login = "", int database = 0) const;

  /// Settings for the server here. They have a secret, and are patient for the sake of busy
  /// machines.
  Config config(Config base = {}) const;
  Environment environment(Environment changes = {}) const;

  /// The same with no secret, and leave to go without.
  Config unsigned_config(Config base = {}) const;
  Environment unsigned_environment(Environment changes = {}) const;

 private:
  int descriptor_, number_;
};

/// A real server that keeps nothing on disk: redis-server, or the program that REDIS_SERVER names.
class RedisServer : public Port {
 public:
  RedisServer() { start(); }

  void start();
  void kill() { process_.reset(); }
  void signal(int number) const { process_->signal(number); }

  RedisReply ask(RedisCommand command, int database = 0) const;
  std::vector<std::string> keys(const std::string& pattern, int database = 0) const;

  /// Rewrites every record.
  void alter(const std::function<void(std::string&)>& change) const;

 private:
  Scratch folder_;
  std::optional<Process> process_;
};

/// A certificate authority that openssl makes.
class Authority {
 public:
  Authority();

  fs::path certificate() const { return folder_ / "ca.pem"; }

  /// Has `server` speak TLS on `port` too, with a certificate for `names`, such as "DNS:localhost".
  /// It is valid from 2000 until the year `end`.
  void certify(const RedisServer& server, const Port& port, const std::string& names,
               int end = 2999) const;

 private:
  void openssl(const std::string& arguments) const;

  Scratch folder_;
};

/// Reads a request from each connection, and leaves the answer to a function.
class MockServer : public Port {
 public:
  /// Gives false once the client has gone.
  using Send = std::function<bool(std::string_view)>;

  explicit MockServer(std::function<void(const std::string& request, const Send&)> answer);
  ~MockServer();

  int connections() const { return connections_; }

 private:
  std::atomic<int> connections_ = 0;
  std::jthread thread_;
};

}  // namespace fusejit::test
