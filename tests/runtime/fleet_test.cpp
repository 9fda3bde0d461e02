// Processes that share nothing but a real Redis.
#include <csignal>
#include <list>

#include "cache/disk_cache.hpp"
#include "deploy/pack.hpp"
#include "tests/servers.hpp"

namespace fusejit::test {
namespace {

constexpr int key_count = 20;

int count_in(const Result& result, const std::string& name) {
  return std::stoi(result.out.substr(result.out.find(name + '=') + name.size() + 1));
}

class Fleet {
 public:
  /// Each node launches every key, starting from one of four places.
  Fleet(const RedisServer& server, int size) {
    for (int node = 0; node < size; ++node) {
      std::vector<std::string> command{build_folder() / "probe"};
      for (int i = 0; i < key_count; ++i)
        command.push_back(formatted("launch={}", 8 + 8 * ((i + 5 * node) % key_count)));
      nodes_.emplace_back(command, sandbox(disks_.emplace_back(),
                                           server.environment({{"FUSEJIT_LOCK_TIMEOUT", "10m"}})));
    }
  }

  /// Checks that every node ends with every key on its disk, and gives the number of compiles.
  int finish(std::size_t most_warnings_each) {
    int compiles = 0;
    for (Process& node : nodes_) {
      const Result result = node.wait();
      REQUIRE_MESSAGE(result.code == 0, result.err);
      CHECK_LE(split(result.err, "\n").size(), most_warnings_each);
      CHECK_EQ(count_in(result, "compiles") + count_in(result, "remote_hits"), key_count);
      compiles += count_in(result, "compiles");
    }
    for (const Scratch& disk : disks_) CHECK_EQ(disk.files("cache", ".fjk").size(), key_count);
    return compiles;
  }

 private:
  std::list<Scratch> disks_;
  std::list<Process> nodes_;
};

/// A remote with an unsigned kernel that someone has altered, and a machine that has fetched it.
struct Poisoned {
  Poisoned() {
    scratch.write("m.json", manifest.to_json());
    const Scratch elsewhere;
    warm(Engine(elsewhere.config()), manifest);
    Entry entry = DiskCache(elsewhere / "cache", 0).files().at(0).read();
    entry.binary.cubin += poison;
    RemoteCache(server.unsigned_config()).publish(entry);
    fetch();
  }

  void fetch() const {
    fs::remove_all(scratch / "cache");
    REQUIRE_EQ(warm(Engine(server.unsigned_config(scratch.config())), manifest).cached, 1);
  }

  static constexpr const char* poison = "a stranger's code";
  const char* const source = "__global__ void k() {}";
  const Manifest manifest = Manifest().add_kernel(source, "k").add_arch("sm_90");
  const RedisServer server;
  const Scratch scratch;
};

}  // namespace

TEST_CASE("fleet: 32 processes with 20 keys make 20 compiles") {
  const RedisServer server;
  CHECK_EQ(Fleet(server, 32).finish(0), key_count);
  CHECK_EQ(server.keys("*").size(), key_count);
}

TEST_CASE("fleet: the server is killed and restarted midway") {
  RedisServer server;
  Fleet early(server, 3);
  wait_for([&] { return server.keys("*:kernel:*").size() >= 8; });
  server.kill();
  server.start();
  CHECK_LE(Fleet(server, 3).finish(0), key_count);
  CHECK_GE(early.finish(1), 8);
  CHECK_EQ(server.keys("*:kernel:*").size(), key_count);
}

TEST_CASE("fleet: when a lease's holder is killed one waiter takes over") {
  const RedisServer server;
  const auto node = [&](const char* lease) {
    return server.environment({{"FUSEJIT_CACHE_SIZE", "0"}, {"FUSEJIT_LOCK_TIMEOUT", lease}});
  };
  const Scratch scratch;
  const std::vector<std::string> command{build_folder() / "probe", "slow"};
  Process holder(command, sandbox(scratch, node("2s")));
  wait_for([&] { return !server.keys("*:lease:*").empty(); });
  holder.signal(SIGKILL);
  REQUIRE_EQ(holder.wait().code, -SIGKILL);

  std::list<Process> waiters;
  for (int i = 0; i < 4; ++i) waiters.emplace_back(command, sandbox(scratch, node("10m")));
  int compiles = 0;
  for (Process& waiter : waiters) {
    const Result result = waiter.wait();
    CHECK_EQ(result.err, "");
    compiles += count_in(result, "compiles");
  }
  CHECK_EQ(compiles, 1);
}

TEST_CASE("fleet: an altered entry is compiled again and replaced") {
  for (const char* secret : {"", "secret"}) {
    const RedisServer server;
    const auto launch = [&] {
      return run_probe(Scratch(), {"launch=8"},
                       server.unsigned_environment({{"FUSEJIT_REMOTE_SECRET", secret}}));
    };
    launch();
    server.alter([](std::string& record) { record.at(record.find("\177ELF") + 1) ^= 4; });
    const Result second = launch();
    CHECK_EQ(count_in(second, "compiles"), 1);
    CHECK_EQ(split(second.err, "\n").size(), 1);
    CHECK_HAS(second.err, "warning: ignoring");
    const Result third = launch();
    CHECK_EQ(third.err, "");
    CHECK_EQ(count_in(third, "remote_hits"), 1);
    CHECK_FALSE(contains(third.out, "libnvrtc"));
  }
}

TEST_CASE("fleet: what was fetched without a secret is neither run nor signed with one") {
  const RedisServer server;
  const Scratch node;
  const auto launch = [&](const Scratch& disk, const char* secret) {
    return run_probe(disk, {"launch=8"},
                     server.unsigned_environment({{"FUSEJIT_REMOTE_SECRET", secret}}));
  };
  launch(Scratch(), "");
  CHECK_EQ(count_in(launch(node, ""), "remote_hits"), 1);
  CHECK_EQ(count_in(launch(node, ""), "disk_hits"), 1);
  CHECK_EQ(count_in(launch(node, "secret"), "compiles"), 1);
  CHECK_EQ(count_in(launch(node, "secret"), "disk_hits"), 1);
}

TEST_CASE_FIXTURE(Poisoned,
                  "fleet: what was fetched unsigned runs only with leave, even with no remote") {
  Config config = scratch.config();
  config.compile = CompileMode::off;
  CHECK_ERROR(Engine(config).kernel(source, "k").launch({}), not_cached, "without a secret");
  CHECK_EQ(run_cli(scratch, {"warm", "--check", "m.json"}).code, 1);
  config.remote_run_unsigned_code = true;
  CHECK_NOTHROW(Engine(config).kernel(source, "k").launch({}));
  CHECK_EQ(warm(Engine(scratch.config()), manifest).compiled, 1);
}

TEST_CASE_FIXTURE(Poisoned, "fleet: what is unsigned is neither packed nor published signed") {
  const fs::path bundle = scratch / "k.fjb";
  const auto check_and_poison_again = [&] {
    CHECK_FALSE(contains(slurp(bundle), poison));
    fs::remove(bundle);
    fetch();
  };
  const std::vector<std::string> packing{"pack", "m.json", "-o", bundle};
  for (const Environment& variables :
       {Environment{}, server.unsigned_environment(),
        server.unsigned_environment({{"FUSEJIT_CACHE_SIZE", "0"}})}) {
    CHECK_HAS(run_cli(scratch, packing, variables).out, "1 compiled");
    check_and_poison_again();
  }
  CHECK_EQ(pack(server.unsigned_config(scratch.config()), manifest, bundle, {}).compiled, 1);
  check_and_poison_again();
  CHECK_HAS(
      run_cli(scratch, packing, server.unsigned_environment({{"FUSEJIT_NVRTC", "/none"}})).err,
      "fetched unsigned is never packed");
  CHECK_FALSE(fs::exists(bundle));

  const Environment signing = server.unsigned_environment({{"FUSEJIT_REMOTE_SECRET", "secret"}});
  CHECK_HAS(run_cli(scratch, {"warm", "m.json"}, signing).out, "1 compiled", "1 published");
  server.alter([](const std::string& record) { CHECK_FALSE(contains(record, poison)); });
}

TEST_CASE("fleet: nothing that a kernel's author wrote as text is published") {
  const RedisServer server;
  const char* source = "#include \"k.h\"\n__global__ void k(int* p) { int confidential; *p = N; }";
  const Manifest manifest = Manifest().add_arch("sm_90").add_kernel(
      source, "k", {},
      {.headers = {{"k.h", "// confidential"}},
       .flags = {"-lineinfo", "-DN=sizeof(\"confidential\")"}});
  const Scratch first, second;
  CHECK_EQ(warm(Engine(server.config(first.config())), manifest).published, 1);
  CHECK_HAS(DiskCache(first / "cache", 0).files().at(0).read().binary.log, "confidential");
  server.alter([](const std::string& record) { CHECK_FALSE(contains(record, "confidential")); });

  CHECK_EQ(warm(Engine(server.config(second.config())), manifest).cached, 1);
  const std::string id = hex(DiskCache(second / "cache", 0).files().at(0).id);
  CHECK_HAS(run_cli(second, {"cache", "show", id}).out, "-lineinfo");
  CHECK_HAS(run_cli(second, {"cache", "show", id, "--source"}).err, "without its source");
}

TEST_CASE("fleet: with compiling off the remote serves and a miss names its failure") {
  RedisServer server;
  run_probe(Scratch(), {"warm=8"}, server.environment());
  const Environment off = server.environment({{"FUSEJIT_COMPILE", "off"}});
  const Scratch node;
  CHECK_EQ(count_in(run_probe(node, {"launch=8"}, off), "remote_hits"), 1);
  server.kill();
  const Result again = run_probe(node, {"launch=8"}, off);
  CHECK_EQ(again.err, "");
  CHECK_EQ(count_in(again, "disk_hits"), 1);
  CHECK_HAS(run_probe(node, {"launch=16"}, off).err, "compiling is off", "has failed");
}

}  // namespace fusejit::test
