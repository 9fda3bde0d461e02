#include "cache/tcp.hpp"

#include <future>
#include <thread>
#include <vector>

#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/use_future.hpp>
#include <asio/write.hpp>

#include "support/error.hpp"

namespace fusejit {
namespace {

using asio::ip::tcp;

/// Asio's asynchronous resolver waits for a lookup that is cancelled, so a name is looked up in a
/// thread that can be left behind.
std::vector<tcp::endpoint> resolve(const std::string& host, int port, Deadline deadline) {
  std::error_code is_name;
  if (const auto address = asio::ip::make_address(host, is_name); !is_name)
    return {{address, static_cast<std::uint16_t>(port)}};

  std::packaged_task look_up([=] {
    asio::io_context context;
    const auto found = tcp::resolver(context).resolve(host, std::to_string(port));
    return std::vector<tcp::endpoint>(found.begin(), found.end());
  });
  auto answer = look_up.get_future();
  std::thread thread(std::move(look_up));
  if (answer.wait_until(deadline) == std::future_status::timeout) {
    thread.detach();
    fail(ErrorKind::io, "its name was not looked up in time");
  }
  thread.join();
  return answer.get();
}

class TcpChannel : public Channel {
 public:
  TcpChannel(const tcp::endpoint& address, Deadline deadline) {
    // A socket that Asio opens would be passed on by exec.
    const int descriptor = socket(address.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0) throw std::system_error(errno, std::generic_category());
    socket_.assign(address.protocol(), descriptor);
    socket_.set_option(tcp::no_delay(true));
    // Connections are short and many, and each would otherwise keep its port for a minute.
    const linger none{1, 0};  // Asio undoes a linger that is set through it.
    setsockopt(descriptor, SOL_SOCKET, SO_LINGER, &none, sizeof none);
    await(socket_.async_connect(address, asio::use_future), deadline);
  }

  void send(std::string_view bytes, Deadline deadline) override {
    await(asio::async_write(socket_, asio::buffer(bytes), asio::use_future), deadline);
  }

  std::string_view receive(std::span<char> buffer, Deadline deadline) override {
    const auto space = asio::buffer(buffer.data(), buffer.size());
    return {buffer.data(), await(socket_.async_read_some(space, asio::use_future), deadline)};
  }

 private:
  template <class Result>
  Result await(std::future<Result> result, Deadline deadline) try {
    context_.restart();
    context_.run_until(deadline);
    if (result.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
      fail(ErrorKind::io, "it did not answer in time");
    return result.get();
  } catch (const std::system_error& error) {
    fail(ErrorKind::io, "{}",
         error.code() == asio::error::eof ? "it closed the connection" : error.code().message());
  }

  asio::io_context context_;
  tcp::socket socket_{context_};
};

}  // namespace

std::unique_ptr<Channel> connect_tcp(const std::string& host, int port, Deadline deadline) {
  std::vector<tcp::endpoint> addresses;
  try {
    addresses = resolve(host, port, deadline);
    for (const tcp::endpoint& address : std::span(addresses).first(addresses.size() - 1)) {
      try {
        return std::make_unique<TcpChannel>(address,
                                            deadline - (deadline - Deadline::clock::now()) / 2);
      } catch (const std::runtime_error&) {
        continue;  // The next has half of the time that is left, and the last all of it.
      }
    }
    return std::make_unique<TcpChannel>(addresses.back(), deadline);
  } catch (const std::system_error& error) {
    fail(ErrorKind::io, "{}{}", addresses.empty() ? "its name cannot be looked up: " : "",
         error.code().message());
  }
}

}  // namespace fusejit
