/// A TCP client that never waits past a deadline, raises no signal and is not passed on by exec.
/// Failures are ErrorKind::io.
#pragma once

#include <chrono>
#include <span>
#include <string>
#include <string_view>

struct addrinfo;

namespace fusejit {

using Deadline = std::chrono::steady_clock::time_point;

class Socket {
 public:
  /// Tries each of the host's addresses. Looking them up counts against the deadline too.
  static Socket connect(const std::string& host, int port, Deadline deadline);

  Socket(Socket&& other) noexcept;
  Socket& operator=(Socket&&) = delete;

  /// Drops whatever the other end has not acknowledged.
  ~Socket();

  void send(std::string_view bytes, Deadline deadline) const;

  /// At least one byte, in `buffer`.
  std::string_view receive(std::span<char> buffer, Deadline deadline) const;

 private:
  explicit Socket(int family);

  void connect(const addrinfo& address, Deadline deadline) const;
  void wait_for(short events, Deadline deadline) const;

  int descriptor_;
};

}  // namespace fusejit
