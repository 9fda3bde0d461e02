#include "cache/remote_cache.hpp"

#include <csignal>
#include <random>

#include <sys/wait.h>
#include <unistd.h>

#include "cache/remote_record.hpp"
#include "support/process.hpp"
#include "tests/cache/samples.hpp"
#include "tests/servers.hpp"

namespace fusejit::test {
namespace {

using namespace std::chrono_literals;
using enum Publication;

const auto take_any = [](const std::vector<Entry>& builds) { return !builds.empty(); };

Config with_secret(Config config, std::string secret) {
  config.remote_secret = std::move(secret);
  return config;
}

/// The bytes of the entry that comes back for this one.
std::string as_published(Entry entry) {
  entry.sources.clear();
  entry.binary.log.clear();
  return entry.encode();
}

/// Runs every operation, none of which may succeed, and gives the one warning.
std::string warning_of(const Config& config) {
  const Entry entry = sample_entry(1);
  const RemoteCache remote(config);
  const std::string log = stderr_of([&] {
    CHECK(remote.find(entry.key).empty());
    CHECK(remote.publish(entry).publication == failed);
    CHECK(remote.await_turn(entry.key, take_any) == nullptr);
  });
  CHECK_EQ(split(log, "\n").size(), 1);
  return log;
}

}  // namespace

TEST_CASE("remote: URLs are read as people write them") {
  const auto read = [](const char* text) {
    const RedisUrl url = RedisUrl::parse(text);
    return formatted("{}|{}|{}", url.user, url.password, url.name());
  };
  CHECK_EQ(read("redis://cache"), "||redis://cache:6379/0");
  CHECK_EQ(read(" Valkey://a-b.c:1/\n"), "||redis://a-b.c:1/0");
  CHECK_EQ(read("redis://me:p@ss:/w@h:7/3"), "me|p@ss:/w|redis://h:7/3");
  CHECK_EQ(read("redis://:a%3Fb%25@[::1]:7"), "|a?b%|redis://[::1]:7/0");
  CHECK_EQ(read("redis://me@[::1]"), "me||redis://[::1]:6379/0");
  CHECK_EQ(read("REDISS://:word@h"), "|word|rediss://h:6379/0");
  CHECK_EQ(read("valkeys://h"), "||rediss://h:6379/0");
  for (const char* bad :
       {"hunter2", "https://:hunter2@h", "rediss://:hunter2@.h", "redis://me:hunter2",
        "redis://hunter2@", "redis://:hunter2%@h", "redis://h/hunter2",
        "redis://h?password=hunter2", "redis://:hunter2@h:65536", "redis://:hunter2@h/-1",
        "redis://[hunter2"}) {
    CHECK_ERROR(RedisUrl::parse(bad), invalid_argument, "write it like");
    CHECK_FALSE(contains(unmet([&] { RedisUrl::parse(bad); }, ErrorKind::io, {}), "hunter2"));
  }
}

TEST_CASE("remote: each compiler's build is published once and comes back whole") {
  const RedisServer server;
  Config config = server.config();
  config.remote = formatted("redis://localhost:{}", server.number());
  const RemoteCache remote(config);
  Entry entry = sample_entry(1, 3 << 20);
  CHECK(remote.find(entry.key).empty());
  CHECK(remote.publish(entry).publication == done);
  CHECK(remote.publish(entry).publication == already_there);
  CHECK(remote.find(entry.key).at(0).encode() == as_published(entry));
  entry.binary.compiler.major = 12;
  CHECK(remote.publish(entry).publication == done);
  CHECK_EQ(remote.find(entry.key).size(), 2);

  const Entry huge = sample_entry(2, RemoteCache::max_record_bytes);
  CHECK_HAS(stderr_of([&] { CHECK(remote.publish(huge).publication == failed); }), "over 16.0 MiB");
  CHECK_FALSE(remote.is_paused());
}

TEST_CASE("remote: with a secret no byte of a record can change") {
  const Entry entry = sample_entry(1);
  const RecordPlace place = RecordPlace::of(entry);
  const std::string record = seal_record(entry, "secret");
  CHECK(open_record(record, place, "secret").encode() == as_published(entry));
  CHECK(open_record(record, place, "").encode() == as_published(entry));
  for (std::size_t i = 0; i < record.size(); ++i) {
    std::string altered = record;
    altered[i] ^= 1;
    CHECK_ERROR(open_record(altered, place, "secret"), format);
    CHECK_ERROR(open_record(record.substr(0, i), place, "secret"), format);
  }
  const RecordPlace other = RecordPlace::of(sample_entry(2));
  CHECK_ERROR(open_record(record, other, "secret"), format, "altered");
  CHECK_ERROR(open_record(record, {place.key, "0"}, "secret"), format, "altered");
  CHECK_ERROR(open_record(record, other, ""), format, "another kernel");
}

TEST_CASE("remote: what is unsigned or wrongly signed is a miss with one warning") {
  const RedisServer server;
  const Entry genuine = sample_entry(1);
  Entry forged = genuine;
  forged.binary.cubin = "other code, with a right checksum";
  for (const auto& [secret, why] : {std::pair{"", "not signed"}, {"guess", "another secret"}}) {
    server.ask({"FLUSHALL"});
    RemoteCache(with_secret(server.unsigned_config(), secret)).publish(forged);
    const RemoteCache remote(with_secret(server.unsigned_config(), "hunter2"));
    const std::string log = stderr_of([&] {
      CHECK(remote.find(genuine.key).empty());
      CHECK(remote.publish(genuine).publication == done);
    });
    CHECK_HAS(log, "warning", why);
    CHECK_EQ(split(log, "\n").size(), 1);
    CHECK_FALSE(contains(log, "hunter2"));
    CHECK_EQ(remote.find(genuine.key).at(0).binary.cubin, genuine.binary.cubin);
  }
}

TEST_CASE("remote: it needs a secret or leave to run unsigned code") {
  const RedisServer server;
  CHECK_ERROR(Engine(with_secret(server.config(), "")), invalid_argument, "FUSEJIT_REMOTE_SECRET",
              "FUSEJIT_REMOTE_RUN_UNSIGNED_CODE");
  CHECK_ERROR(Engine(with_secret(server.unsigned_config(), " ")), invalid_argument, "blank");

  const RemoteCache open(server.unsigned_config());
  open.publish(sample_entry(1));
  const Entry fetched = open.find(sample_entry(1).key).at(0);
  server.ask({"FLUSHALL"});
  CHECK(RemoteCache(server.config()).publish(fetched).publication == not_wanted);
  CHECK(server.keys("*").empty());
}

TEST_CASE("remote: no source, log, flag or string is published, and the entry has its key again") {
  const RedisServer server;
  const RemoteCache remote(server.config());
  for (const Field& field : {Field{"param N", "2"},
                             {"flag 1", "-DBODY=confidential"},
                             {"nvcc flags", "-DBODY=confidential"},
                             {"param S", R"("confidential")"}}) {
    Entry entry = sample_entry(1);
    entry.key = Key({{"name", "k"}, {"kind", "kernel"}, field});
    entry.sources[0].value = entry.binary.log = "confidential";
    CHECK(remote.publish(entry).publication == done);
    CHECK(remote.publish(entry).publication == already_there);
    CHECK(remote.find(entry.key).at(0).encode() == as_published(entry));
    CHECK_ERROR(open_record(seal_record(entry, ""), RecordPlace::of(sample_entry(1)), ""), format,
                "another kernel");
  }
  server.alter([](const std::string& record) { CHECK_FALSE(contains(record, "confidential")); });
}

TEST_CASE("remote: a user without a password is not sent as one") {
  const RedisServer server;
  server.ask({"ACL", "SETUSER", "me", "on", "nopass", "~*", "+@all"});
  Config config = server.config();
  config.remote = server.url("me@");
  CHECK_EQ(RemoteCache(config).connect().ask({"ACL", "WHOAMI"}).text(), "me");

  server.ask({"CONFIG", "SET", "requirepass", "hunter2"});
  config.remote = server.url("hunter2@");
  const std::string warning = warning_of(config);
  CHECK_HAS(warning, "redis://:password@host");
  CHECK_FALSE(contains(warning, "hunter"));
}

TEST_CASE("remote: host code travels only with a secret") {
  const RedisServer server;
  Entry host = sample_entry(1);
  host.key = Key({{"name", "module"}, {"kind", "host"}, {"arch", "x86_64"}});
  const RemoteCache open(server.unsigned_config()), signing(server.config());
  CHECK(open.publish(host).publication == not_wanted);
  CHECK(signing.publish(host).publication == done);
  CHECK_EQ(signing.find(host.key).size(), 1);
  CHECK(open.find(host.key).empty());
  open.await_turn(host.key, [](const std::vector<Entry>&) {
    FAIL("it was offered");
    return true;
  });
}

TEST_CASE("remote: users and databases work and passwords are never shown") {
  const RedisServer server;
  server.ask({"ACL", "SETUSER", "fleet", "on", ">hunter2", "~fusejit:*", "+select", "+hgetall",
              "+hset", "+pexpire", "+set", "+get", "+del"});
  Config config = server.config();
  config.remote_expiry = 1h;
  config.remote = server.url("fleet:hunter2@", 3);
  CHECK_EQ(stderr_of([&] {
             const RemoteCache remote(config);
             const auto lease = remote.await_turn(sample_entry(2).key, take_any);
             CHECK(remote.publish(sample_entry(2)).publication == done);
           }),
           "");
  CHECK_EQ(server.keys("*", 3).size(), 1);
  server.ask({"ACL", "SETUSER", "reader", "on", ">r", "~fusejit:*", "+select", "+hgetall", "+get"});
  Config reading = config;
  reading.remote = server.url("reader:r@", 3);
  reading.remote_read_only = true;
  const RemoteCache reader(reading);
  reader.await_turn(sample_entry(1).key, take_any);
  CHECK_EQ(reader.find(sample_entry(2).key).size(), 1);

  for (const std::string& url :
       {server.url("fleet:hunter22@"), server.url("hunter2@"), server.url("fleet:hunter2@", 99)}) {
    config.remote = url;
    const std::string warning = warning_of(config);
    CHECK_HAS(warning, "refused");
    CHECK_FALSE(contains(warning, "hunter"));
  }
  CHECK(server.keys("*").empty());

  server.ask({"CONFIG", "SET", "requirepass", "hunter2"});
  CHECK_HAS(warning_of(server.config()), "NOAUTH");
  config.remote = server.url(":hunter2@");
  CHECK(RemoteCache(config).publish(sample_entry(1)).publication == done);
}

TEST_CASE("remote: expiry counts from the last use and read-only writes nothing") {
  const RedisServer server;
  const Entry entry = sample_entry(1);
  const std::string key = RecordPlace::of(entry).key;
  Config config = server.config();
  RemoteCache(config).publish(entry);
  CHECK_EQ(server.ask({"TTL", key}).number(), -1);
  config.remote_expiry = 10h;
  RemoteCache(config).find(entry.key);
  CHECK_GT(server.ask({"TTL", key}).number(), 9 * 3600);

  config.remote_expiry = 1ms;
  config.remote_read_only = true;
  server.ask({"CONFIG", "RESETSTAT"});
  const RemoteCache reader(config);
  CHECK_EQ(reader.find(entry.key).size(), 1);
  CHECK(reader.await_turn(sample_entry(2).key, take_any) == nullptr);
  CHECK(reader.publish(sample_entry(2)).publication == not_wanted);
  const std::string commands = server.ask({"INFO", "commandstats"}).text();
  for (const char* write : {"_set:", "_hset:", "_pexpire:", "_del:"})
    CHECK_FALSE(contains(commands, write));

  config.remote_read_only = false;
  RemoteCache(config).publish(sample_entry(2));
  wait_for([&] { return server.keys("*") == std::vector{key}; });
}

TEST_CASE("remote: a wait for a lease is bounded and only its holder releases it") {
  const RedisServer server;
  const Entry entry = sample_entry(1);
  Config config = server.config();
  config.lock_timeout = 1h;
  const RemoteCache patient(config);
  Store::Turn lease = patient.await_turn(entry.key, take_any);
  const std::string name = server.keys("*:lease:*").at(0);

  config.lock_timeout = 50ms;
  CHECK(RemoteCache(config).await_turn(entry.key, take_any) == nullptr);
  CHECK_EQ(server.keys("*").size(), 1);
  server.ask({"SET", name, "a later holder"});
  lease.reset();
  CHECK_EQ(server.ask({"GET", name}).text(), "a later holder");
}

TEST_CASE("remote: a server that is down or stopped or full costs one warning") {
  const Port nobody;
  CHECK_HAS(warning_of(nobody.config()), nobody.url(), "Connection refused");

  const RedisServer server;
  server.ask({"CONFIG", "SET", "maxmemory", "1"});
  CHECK_HAS(warning_of(server.config()), "OOM");

  Config hasty = server.config();
  hasty.remote_timeout = 100ms;
  server.signal(SIGSTOP);
  CHECK_HAS(warning_of(hasty), "did not answer in time", "for 3 s");
}

TEST_CASE("remote: a server that refuses writes is still read and gets its lease back") {
  const RedisServer server;
  RemoteCache(server.config()).publish(sample_entry(1));
  server.ask({"ACL", "SETUSER", "default", "-hset"});
  const RemoteCache remote(server.config());
  const std::string log = stderr_of([&] {
    const auto lease = remote.await_turn(sample_entry(2).key, take_any);
    CHECK(remote.publish(sample_entry(2)).publication == failed);
    CHECK(remote.await_turn(sample_entry(3).key, take_any) == nullptr);
    CHECK_EQ(remote.find(sample_entry(1).key).size(), 1);
  });
  CHECK_HAS(log, "only reading", "NOPERM");
  CHECK_EQ(split(log, "\n").size(), 1);
  CHECK(server.keys("*:lease:*").empty());
}

TEST_CASE("remote: junk under one key spoils no other build") {
  const RedisServer server;
  const RemoteCache remote(server.config());
  remote.publish(sample_entry(1));
  server.ask({"HSET", RecordPlace::of(sample_entry(1)).key, "00000000000000aa", "junk"});
  server.ask({"SET", RecordPlace::of(sample_entry(2)).key, "junk"});
  CHECK_EQ(stderr_of([&] { CHECK_EQ(remote.find(sample_entry(1).key).size(), 1); }), "");
  CHECK_HAS(stderr_of([&] { CHECK(remote.find(sample_entry(2).key).empty()); }), "WRONGTYPE");
  CHECK(remote.publish(sample_entry(3)).publication == done);
}

TEST_CASE("remote: a server that only just makes each time limit is left alone too") {
  const MockServer server([](const std::string&, const MockServer::Send& send) {
    std::this_thread::sleep_for(140ms);
    send("*0\r\n");
  });
  Config config = server.config();
  config.remote_timeout = 200ms;
  const RemoteCache remote(config);
  const std::string log = stderr_of([&] {
    for (int i = 0; i < 10; ++i) remote.find(sample_entry(1).key);
  });
  CHECK_HAS(log, "going without");
  CHECK_LE(server.connections(), 2);
}

TEST_CASE("remote: a fork ends another thread's wait for a lease") {
  const RedisServer server;
  const Key key = sample_entry(1).key;
  Config config = server.config();
  config.lock_timeout = 1h;
  const RemoteCache remote(config);
  const Store::Turn held = remote.await_turn(key, take_any);
  std::atomic<bool> is_waiting = false;
  const std::jthread waiter([&] {
    const ForkBarrier barrier;
    remote.await_turn(key, [&](const std::vector<Entry>&) { return !(is_waiting = true); });
  });
  wait_for([&] { return is_waiting.load(); });
  const pid_t child = fork();
  if (child == 0) {
    const ForkBarrier barrier;  // This throws if the fork went ahead without the waiter.
    _exit(7);
  }
  int status = 0;
  waitpid(child, &status, 0);
  CHECK_EQ(WEXITSTATUS(status), 7);
}

TEST_CASE("remote: a server that answers nonsense is asked once") {
  using Send = MockServer::Send;
  const auto expect = [](const std::string& start, const std::string& for_ever, const char* why) {
    const MockServer server([&](const std::string&, const Send& send) {
      for (send(start); !for_ever.empty() && send(for_ever);) {
      }
    });
    CHECK_HAS(warning_of(server.config()), why);
    CHECK_EQ(server.connections(), 1);
  };
  expect("", "", "closed the connection");
  expect("*2\r\n$5\r\nhalf", "", "closed the connection");
  for (const char* nonsense : {"HTTP/1.1 400 Bad Request\r\n", ":1\r\n", "*1\r\n$1\r\na\r\n",
                               "*2\r\n:1\r\n:2\r\n", "$-7\r\n", "*2000000000\r\n"})
    expect(nonsense, "", "makes no sense");
  expect("", "*1\r\n", "makes no sense");
  expect("*2\r\n$1\r\na\r\n$2000000000\r\n", std::string(1 << 20, 'x'), "over 64.0 MiB");
  expect("-ERR \x1b[2J\a\r\n", "", "ERR ?[2J?");

  const MockServer dripping([](const std::string&, const Send& send) {
    for (send("$1000000\r\n"); send("x");) std::this_thread::sleep_for(5ms);
  });
  Config hasty = dripping.config();
  hasty.remote_timeout = 100ms;
  CHECK_HAS(warning_of(hasty), "did not answer in time");

  const MockServer echoing([](const std::string& request, const Send& send) {
    send("-ERR " + replace_all(request, "\r\n", " ") + "\r\n");
  });
  Config logging_in = echoing.config();
  logging_in.remote = echoing.url("me:hunter2@");
  CHECK_FALSE(contains(warning_of(logging_in), "hunter"));
}

TEST_CASE("remote: a mangled reply is a miss or the whole entry") {
  const Entry entry = sample_entry(1);
  const std::string record = seal_record(entry, "secret");
  const std::string reply = formatted("*2\r\n$16\r\n{}\r\n${}\r\n{}\r\n",
                                      RecordPlace::of(entry).field, record.size(), record);
  std::mt19937 random(9);
  const MockServer server([&](const std::string&, const MockServer::Send& send) {
    std::string mangled = reply;
    for (auto changes = random() % 3; changes > 0; --changes)
      mangled[random() % 48] = std::string_view("*$:+-%~\r\n0129")[random() % 13];
    send(mangled);
  });
  int hits = 0;
  stderr_of([&] {
    for (int i = 0; i < 300; ++i) {
      for (const Entry& found : RemoteCache(server.config()).find(entry.key)) {
        CHECK(found.encode() == as_published(entry));
        ++hits;
      }
    }
  });
  CHECK((hits > 50 && hits < 250));
}

TEST_CASE("remote: a server that comes back is used again") {
  RedisServer server;
  Config config = server.config();
  config.remote_timeout = 50ms;
  const RemoteCache remote(config);
  server.kill();
  const std::string log = stderr_of([&] {
    CHECK(remote.publish(sample_entry(1)).publication == failed);
    server.start();
    wait_for([&] { return remote.publish(sample_entry(1)).publication != failed; });
  });
  CHECK_EQ(split(log, "\n").size(), 1);
  CHECK_EQ(server.keys("*").size(), 1);
}

}  // namespace fusejit::test
