// rediss://, against a real server.
#include <fcntl.h>

#include "cache/remote_cache.hpp"
#include "tests/cache/samples.hpp"
#include "tests/servers.hpp"

namespace fusejit::test {
namespace {

struct TlsServer {
  TlsServer() { authority.certify(server, port, "DNS:localhost,IP:127.0.0.1"); }

  Config config(const char* host = "localhost") const {
    Config config = server.config();
    config.remote = formatted("rediss://{}:{}", host, port.number());
    config.remote_ca_file = authority.certificate();
    return config;
  }

  /// Why a client with a password gives up, before the server has heard any command.
  std::string refusal(Config config) const {
    config.remote = replace_all(config.remote, "://", "://me:hunter2@");
    server.ask({"CONFIG", "RESETSTAT"});
    const std::string log = stderr_of([&] {
      CHECK(RemoteCache(config).publish(sample_entry(1)).publication == Publication::failed);
    });
    CHECK_FALSE(contains(server.ask({"INFO", "commandstats"}).text(), "_auth"));
    CHECK_FALSE(contains(log, "hunter"));
    return log;
  }

  const Authority authority;
  const Port port;
  const RedisServer server;
};

}  // namespace

TEST_CASE_FIXTURE(TlsServer, "tls: entries cross it whole, by name and by address") {
  server.ask({"ACL", "SETUSER", "me", "on", ">hunter2", "~*", "+@all"});
  const Entry entry = sample_entry(1, 3 << 20);
  CHECK(RemoteCache(config("me:hunter2@localhost")).publish(entry).publication ==
        Publication::done);
  const RemoteCache remote(config("127.0.0.1"));
  in_threads(4,
             [&](int) { CHECK(remote.find(entry.key).at(0).binary.cubin == entry.binary.cubin); });
  CHECK(remote.name().starts_with("rediss://"));
}

TEST_CASE_FIXTURE(TlsServer, "tls: a certificate must be trusted, in date and for the host") {
  const Authority other;
  Config trusting_other = config();
  trusting_other.remote_ca_file = other.certificate();
  CHECK_HAS(refusal(trusting_other), "certificate is not accepted");
  trusting_other.remote_ca_file.clear();
  CHECK_HAS(refusal(trusting_other), "certificate is not accepted", "issuer");

  authority.certify(server, port, "DNS:cache.invalid,IP:127.0.0.1");
  CHECK_HAS(refusal(config()), "hostname mismatch");
  authority.certify(server, port, "DNS:localhost");
  CHECK_HAS(refusal(config("127.0.0.1")), "IP address mismatch");
  authority.certify(server, port, "DNS:localhost", 2001);
  CHECK_HAS(refusal(config()), "has expired");
}

TEST_CASE_FIXTURE(TlsServer, "tls: the system's authorities count unless a CA file is named") {
  const Scratch scratch;
  const Authority other;
  Environment variables = server.environment(
      {{"FUSEJIT_REMOTE", config().remote}, {"SSL_CERT_FILE", authority.certificate()}});
  CHECK_HAS(run_cli(scratch, {"cache", "stats"}, variables).out, "rediss://", "0 kernels");
  variables["FUSEJIT_REMOTE_CA_FILE"] = other.certificate();
  CHECK_HAS(run_cli(scratch, {"cache", "stats"}, variables).out, "certificate is not accepted");
}

TEST_CASE_FIXTURE(TlsServer, "tls: a CA file that cannot serve is named") {
  const Scratch scratch;
  Config wrong = config();
  wrong.remote_ca_file = scratch / "ca.pem";
  CHECK_ERROR(RemoteCache{wrong}, invalid_argument, "ca.pem, is not a file");
  scratch.write("ca.pem", "no certificate");
  CHECK_HAS(refusal(wrong), "cannot read PEM certificates from", "ca.pem");
  wrong.remote = server.url();
  CHECK_ERROR(RemoteCache{wrong}, invalid_argument, "rediss://");
}

TEST_CASE_FIXTURE(
    TlsServer, "tls: the time limit covers the handshake, and nothing falls back on plain text") {
  using namespace std::chrono_literals;
  const auto refusal_by = [&](const MockServer& mock) {
    Config hasty = config();
    hasty.remote = formatted("rediss://127.0.0.1:{}", mock.number());
    hasty.remote_timeout = 300ms;
    return refusal(hasty);
  };
  const MockServer dripping([](const std::string&, const MockServer::Send& send) {
    for (send("\x16\x03\x03\x3f\x01"); send("x");) std::this_thread::sleep_for(5ms);
  });
  CHECK_HAS(refusal_by(dripping), "did not answer in time");

  const MockServer plain([](const std::string& request, const MockServer::Send& send) {
    CHECK_FALSE(contains(request, "hunter2"));
    send("-ERR unknown command\r\n");
  });
  CHECK_HAS(refusal_by(plain), "TLS failed");
  CHECK_EQ(plain.connections(), 1);
}

TEST_CASE_FIXTURE(TlsServer, "tls: a connection is closed on exec, and its loss raises no signal") {
  const auto sockets = [] {
    std::vector<int> open;
    for (const std::string& name : list_folder("/proc/self/fd")) {
      std::error_code closed;  // The listing's own is.
      if (fs::is_socket("/proc/self/fd/" + name, closed)) open.push_back(std::stoi(name));
    }
    return open;
  };
  const std::vector<std::string> before = list_folder("/proc/self/fd");
  const std::vector<int> others = sockets();
  for (const Config& settings : {config(), server.config()}) {
    Redis redis = RemoteCache(settings).connect();
    const long long id = redis.ask({"CLIENT", "ID"}).number();
    std::vector<int> own = sockets();
    std::erase_if(own, [&](int socket) { return std::ranges::count(others, socket) > 0; });
    REQUIRE_EQ(own.size(), 1);
    CHECK_EQ(fcntl(own[0], F_GETFD), FD_CLOEXEC);
    server.ask({"CLIENT", "KILL", "ID", std::to_string(id)});
    CHECK_ERROR(redis.ask({"ECHO", std::string(1 << 20, 'x')}), io);
  }
  CHECK(list_folder("/proc/self/fd") == before);
}

}  // namespace fusejit::test
