/// A TCP client that never waits past a deadline, raises no signal and is not passed on by exec.
/// Failures are ErrorKind::io.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace fusejit {

using Deadline = std::chrono::steady_clock::time_point;

/// Bytes to and from a server.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void send(std::string_view bytes, Deadline deadline) = 0;

  /// At least one byte, in `buffer`.
  virtual std::string_view receive(std::span<char> buffer, Deadline deadline) = 0;
};

/// Tries each of the host's addresses. Looking them up counts against the deadline too.
std::unique_ptr<Channel> connect_tcp(const std::string& host, int port, Deadline deadline);

}  // namespace fusejit
