#include "tests/servers.hpp"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/hash.hpp"
#include "support/process.hpp"

namespace fusejit::test {

using namespace std::chrono_literals;

Port::Port() : descriptor_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int on = 1;  // Lets a server bind it too.
  if (bind(descriptor_, generic, size) != 0 || getsockname(descriptor_, generic, &size) != 0 ||
      setsockopt(descriptor_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0)
    fail_io("bind", "a loopback port");
  number_ = ntohs(address.sin_port);
}

Port::~Port() { close(descriptor_); }

std::string Port::url(const std::string& login, int database) const {
  return formatted("redis://{}127.0.0.1:{}/{}", login, number_, database);
}

Config Port::config(Config base) const {
  base.remote = url();
  base.remote_secret = "secret";
  base.remote_timeout = 1min;
  return base;
}

Environment Port::environment(Environment changes) const {
  changes.insert({{"FUSEJIT_REMOTE", url()},
                  {"FUSEJIT_REMOTE_SECRET", "secret"},
                  {"FUSEJIT_REMOTE_TIMEOUT", "1m"}});
  return changes;
}

Config Port::unsigned_config(Config base) const {
  base = config(std::move(base));
  base.remote_secret.clear();
  base.remote_run_unsigned_code = true;
  return base;
}

Environment Port::unsigned_environment(Environment changes) const {
  changes.insert({{"FUSEJIT_REMOTE_SECRET", ""}, {"FUSEJIT_REMOTE_RUN_UNSIGNED_CODE", "on"}});
  return environment(std::move(changes));
}

void RedisServer::start() {
  process_.emplace(
      std::vector<std::string>{fusejit::environment("REDIS_SERVER").value_or("redis-server"),
                               "--bind", "127.0.0.1", "--port", std::to_string(number()), "--save",
                               ""},
      Environment{}, folder_.path());
  wait_for([&] {
    try {
      return ask({"PING"}).text() == "PONG";
    } catch (const Error&) {
      return false;
    }
  });
}

RedisReply RedisServer::ask(RedisCommand command, int database) const {
  return Redis(RedisUrl::parse(url("", database)), 1min).ask(std::move(command));
}

std::vector<std::string> RedisServer::keys(const std::string& pattern, int database) const {
  const RedisReply reply = ask({"KEYS", pattern}, database);
  std::vector<std::string> names;
  for (const RedisReply& name : reply.items()) names.push_back(name.text());
  return names;
}

void RedisServer::alter(const std::function<void(std::string&)>& change) const {
  for (const std::string& key : keys("*:kernel:*")) {
    const RedisReply records = ask({"HGETALL", key});
    for (std::size_t i = 0; i < records.items().size(); i += 2) {
      std::string record = records[i + 1].text();
      change(record);
      ask({"HSET", key, records[i].text(), record});
    }
  }
}

Authority::Authority() {
  for (const char* name : {"ca", "server"})
    openssl(formatted("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out {}.key", name));
  openssl("req -x509 -key ca.key -subj /CN=authority -days 2 -out ca.pem");
  openssl("req -new -key server.key -subj /CN=server -out server.csr");
  folder_.write("ca.cnf",
                "database = issued\nunique_subject = no\nrand_serial = yes\npolicy = any\n"
                "[any]\ncommonName = supplied\n");
  folder_.write("issued", "");
}

void Authority::openssl(const std::string& arguments) const {
  const Result result = Process(split("openssl " + arguments, " "), {}, folder_.path()).wait();
  REQUIRE_MESSAGE(result.code == 0, result.err);
}

void Authority::certify(const RedisServer& server, const Port& port, const std::string& names,
                        int end) const {
  const std::string issued = random_token() + ".pem";  // Redis reads it only if its name is new.
  folder_.write("names", "subjectAltName=" + names);
  openssl(formatted(
      "ca -batch -config ca.cnf -name default -cert ca.pem -keyfile ca.key -md sha256 -outdir . "
      "-in server.csr -extfile names -startdate 20000101000000Z -enddate {}0101000000Z -out {}",
      end, issued));
  server.ask({"CONFIG", "SET", "tls-cert-file", folder_ / issued, "tls-key-file",
              folder_ / "server.key", "tls-auth-clients", "no", "tls-port",
              std::to_string(port.number())});
}

MockServer::MockServer(std::function<void(const std::string&, const Send&)> answer) {
  if (listen(descriptor(), 16) != 0) fail_io("listen on", "a loopback port");
  thread_ = std::jthread([this, answer = std::move(answer)](const std::stop_token& stop) {
    for (pollfd watched{descriptor(), POLLIN, 0}; !stop.stop_requested();) {
      if (poll(&watched, 1, 2) <= 0) continue;
      const int client = accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC);
      ++connections_;
      std::string request(4096, '\0');
      request.resize(static_cast<std::size_t>(
          std::max<ssize_t>(0, recv(client, request.data(), request.size(), 0))));
      answer(request, [&](std::string_view bytes) {
        return send(client, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
      });
      close(client);
    }
  });
}

MockServer::~MockServer() = default;

}  // namespace fusejit::test
