#include <nlohmann/json.hpp>

#include "tests/servers.hpp"

namespace fusejit::test {
namespace {

using nlohmann::json;

std::vector<std::string> warming(const std::string& widths) {
  return {"warm", "--arch", "90", "--json", "--op", "rms_norm dtype=bf16 hidden=" + widths};
}

/// Compiled, cached, published and unpublished.
std::string remote_counts(const Result& result) {
  CHECK_EQ(result.code, 0);
  std::vector<std::string> numbers;
  for (const char* key : {"compiled", "cached", "published", "unpublished"})
    numbers.push_back(json::parse(result.out).at(key).dump());
  return join(numbers, " ");
}

}  // namespace

TEST_CASE("warm fills the remote from the compiler and from the disk") {
  RedisServer server;
  const Scratch first, second;
  CHECK_EQ(remote_counts(run_cli(first, warming("8"))), "2 0 0 0");
  CHECK_EQ(remote_counts(run_cli(first, warming("8,16"), server.environment())), "2 2 4 0");
  CHECK_EQ(remote_counts(run_cli(first, warming("8,16"), server.environment())), "0 4 0 0");
  const Environment reading = server.environment({{"FUSEJIT_REMOTE_READ_ONLY", "on"}});
  CHECK_EQ(remote_counts(run_cli(second, warming("8,16,24"), reading)), "2 4 0 0");
  CHECK_EQ(second.files("cache", ".fjk").size(), 6);
  const Environment no_disk = server.environment({{"FUSEJIT_CACHE_SIZE", "0"}});
  CHECK_EQ(remote_counts(run_cli(second, warming("8,32"), no_disk)), "2 2 2 0");

  const auto stats = [&] {
    return json::parse(run_cli(first, {"cache", "stats", "--json"}, server.environment()).out);
  };
  CHECK_EQ(stats().at("remote").at("kernel_count"), 6);
  std::size_t bytes = 0;
  server.alter([&](const std::string& record) { bytes += record.size(); });
  CHECK_EQ(stats().at("remote").at("bytes"), bytes);
  CHECK_HAS(run_cli(first, {"cache", "stats"}, server.environment()).out, server.url(),
            "6 kernels");

  server.kill();
  CHECK_HAS(stats().at("remote").at("error"), "refused");
  const Result down = run_cli(first, warming("8,16"), server.environment());
  CHECK_EQ(remote_counts(down), "0 4 0 4");
  CHECK_EQ(down.err.find("warning"), down.err.rfind("warning"));
  CHECK_HAS(down.err, "warning");
  CHECK_EQ(run_cli(first, warming("8"), no_disk).code, 1);
}

TEST_CASE("warm says that the disk cannot store a kernel even if the remote takes it") {
  RedisServer server;
  const Scratch scratch;
  scratch.write("cache/kernels-v1", "not a folder");
  const Result result = run_cli(scratch, warming("8"), server.environment());
  CHECK_EQ(result.code, 1);
  CHECK_HAS(result.err, "it cannot be stored");
  CHECK_EQ(json::parse(result.out).at("published"), 2);
}

TEST_CASE("doctor reports on the remote and no command shows a password or secret") {
  RedisServer server;
  server.ask({"ACL", "SETUSER", "me", "on", ">hunter2", "~*", "+@all"});
  const Scratch scratch;
  const auto run = [&](const std::vector<std::string>& command, Environment changes = {}) {
    changes.insert({{"FUSEJIT_REMOTE", server.url("me:hunter2@")},
                    {"FUSEJIT_REMOTE_SECRET", "hunter2, and then some"},
                    {"FUSEJIT_LOG", "debug"}});
    const Result result = run_cli(scratch, command, server.environment(changes));
    CHECK_FALSE(contains(result.out + result.err, "hunter"));
    return formatted("{}{}exit {}", result.out, result.err, result.code);
  };
  CHECK_HAS(run(warming("8")), "exit 0");
  CHECK_HAS(run({"cache", "stats", "--json"}), server.url());
  CHECK_HAS(run({"doctor"}), "holds 2 kernels", "(hidden)", "exit 0");
  CHECK_HAS(run({"doctor"}, {{"FUSEJIT_REMOTE_SECRET", ""}}), "has no secret", "exit 1");
  CHECK_HAS(run(warming("8"), {{"FUSEJIT_REMOTE_SECRET", ""}}), "has no secret", "exit 2");
  CHECK_HAS(run({"pack", "--arch", "90", "--op", "rms_norm dtype=bf16 hidden=8", "-o", "k.fjb"},
                {{"FUSEJIT_REMOTE_SECRET", ""}}),
            "has no secret", "exit 2");
  CHECK_HAS(run({"doctor", "--json"},
                {{"FUSEJIT_REMOTE_SECRET", ""}, {"FUSEJIT_REMOTE_RUN_UNSIGNED_CODE", "on"}}),
            "can run code", "exit 0");
  CHECK_HAS(run({"doctor"}, {{"FUSEJIT_REMOTE_SECRET", "hunter3"}}), "short", "2 of 2", "exit 0");
  CHECK_HAS(run({"doctor"}, {{"FUSEJIT_REMOTE_SECRET", " "}}), "set but empty", "exit 1");
  CHECK_HAS(run({"doctor"}, {{"FUSEJIT_REMOTE_SECRT", "hunter2"}}), "FUSEJIT_REMOTE_SECRET");
  CHECK_HAS(run({"doctor"}, {{"FUSEJIT_REMOTE", server.url("me:hunter3@")}}), "password", "exit 1");
  CHECK_HAS(run({"doctor"}, {{"FUSEJIT_REMOTE", "redis://me:hunter2"}}), "port", "exit 1");
  CHECK_HAS(run(warming("8"), {{"FUSEJIT_REMOTE", "me:hunter2@host"}}), "redis://", "exit 2");
  CHECK_HAS(run(warming("8"), {{"FUSEJIT_REMOTE_TIMEOUT", "0"}}), "1 ms to an hour", "exit 2");

  server.ask({"ACL", "SETUSER", "me", "-hset"});
  CHECK_HAS(run({"doctor"}), "cannot be written", "HSET", "exit 1");
  server.ask({"CONFIG", "SET", "maxmemory", "1"});
  CHECK_HAS(run({"doctor"}), "cannot be written", "exit 1");
  CHECK_HAS(run({"doctor"}, {{"FUSEJIT_REMOTE_READ_ONLY", "on"}}), "exit 0");
  server.kill();
  CHECK_HAS(run({"doctor"}), "Connection refused", "exit 1");
}

}  // namespace fusejit::test
