#include "support/socket.hpp"

#include <algorithm>
#include <cerrno>
#include <future>
#include <memory>
#include <thread>

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/error.hpp"

namespace fusejit {
namespace {

using Clock = Deadline::clock;

[[noreturn]] void fail_with(int error) {
  fail(ErrorKind::io, "{}", std::generic_category().message(error));
}

struct Addresses {
  std::shared_ptr<addrinfo> first;
  int error;
};

Addresses look_up(const std::string& host, int port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first);
  return {error == 0 ? std::shared_ptr<addrinfo>(first, freeaddrinfo) : nullptr, error};
}

/// getaddrinfo takes no time limit, so a name is looked up in a thread that can be left behind.
std::shared_ptr<addrinfo> resolve(const std::string& host, int port, Deadline deadline) {
  if (auto numeric = look_up(host, port, AI_NUMERICHOST).first) return numeric;
  std::packaged_task task([=] { return look_up(host, port, 0); });
  std::future<Addresses> answer = task.get_future();
  std::thread thread(std::move(task));
  if (answer.wait_until(deadline) == std::future_status::timeout) {
    thread.detach();
    fail(ErrorKind::io, "its name was not looked up in time");
  }
  thread.join();
  const auto [first, error] = answer.get();
  if (error != 0) fail(ErrorKind::io, "its name cannot be looked up: {}", gai_strerror(error));
  return first;
}

}  // namespace

Socket::Socket(int family)
    : descriptor_(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  if (descriptor_ < 0) fail_with(errno);
  const int on = 1;
  setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  // Connections are short and many, and each would otherwise keep its port for a minute.
  const linger none{1, 0};
  setsockopt(descriptor_, SOL_SOCKET, SO_LINGER, &none, sizeof none);
}

Socket::Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Socket Socket::connect(const std::string& host, int port, Deadline deadline) {
  const std::shared_ptr<addrinfo> first = resolve(host, port, deadline);
  for (const addrinfo* address = first.get();; address = address->ai_next) {
    const bool is_last = address->ai_next == nullptr;
    try {
      Socket socket(address->ai_family);
      socket.connect(*address, is_last ? deadline : deadline - (deadline - Clock::now()) / 2);
      return socket;
    } catch (const Error&) {
      if (is_last) throw;
    }
  }
}

void Socket::connect(const addrinfo& address, Deadline deadline) const {
  if (::connect(descriptor_, address.ai_addr, address.ai_addrlen) == 0) return;
  if (errno != EINPROGRESS && errno != EINTR) fail_with(errno);
  wait_for(POLLOUT, deadline);
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(descriptor_, SOL_SOCKET, SO_ERROR, &error, &size) != 0) fail_with(errno);
  if (error != 0) fail_with(error);
}

void Socket::wait_for(short events, Deadline deadline) const {
  for (pollfd watched{descriptor_, events, 0};;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) fail(ErrorKind::io, "it did not answer in time");
    const int ready = poll(&watched, 1, static_cast<int>(std::min<std::int64_t>(left, 60'000)));
    if (ready > 0) return;
    if (ready < 0 && errno != EINTR) fail_with(errno);
  }
}

void Socket::send(std::string_view bytes, Deadline deadline) const {
  while (!bytes.empty()) {
    wait_for(POLLOUT, deadline);
    const ssize_t sent = ::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) fail_with(errno);
    if (sent > 0) bytes.remove_prefix(static_cast<std::size_t>(sent));
  }
}

std::string_view Socket::receive(std::span<char> buffer, Deadline deadline) const {
  while (true) {
    wait_for(POLLIN, deadline);
    const ssize_t got = recv(descriptor_, buffer.data(), buffer.size(), 0);
    if (got > 0) return {buffer.data(), static_cast<std::size_t>(got)};
    if (got == 0) fail(ErrorKind::io, "it closed the connection");
    if (errno != EAGAIN && errno != EINTR) fail_with(errno);
  }
}

}  // namespace fusejit
