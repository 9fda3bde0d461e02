#include <csignal>
#include <random>
#include <set>
#include <thread>

#include "cache/disk_cache.hpp"
#include "tests/servers.hpp"
#include "tests/stand_in/driver.hpp"
#include "tests/stress/scale.hpp"

namespace fusejit::test {
namespace {

using namespace std::chrono_literals;
using Command = std::vector<std::string>;

constexpr int kernel_count = 16;

/// It compiles quickly and its entry is large, so that many kills land in a write.
std::string source() {
  return "__global__ void k(int* p) { *p = N; }\n//" + std::string(200'000, '.') + '\n';
}

class Campaign {
 public:
  Campaign() {
    for (const int count : {kernel_count, kernel_count - 1}) {
      Manifest manifest = Manifest().add_arch("sm_90");
      for (int n = 0; n < count; ++n) manifest.add_kernel(source(), "k", {{"N", n}});
      scratch_.write(formatted("{}.json", count), manifest.to_json());
      REQUIRE_EQ(run_cli(scratch_, packing(count), server_.environment()).code, 0);
      bundles_.insert(slurp(bundle_));
    }
    for (const StoredFile& file : cache_.files()) entries_.push_back(file.read());
    REQUIRE_EQ(entries_.size(), kernel_count);
  }

  /// Runs one of the commands, and kills it somewhere within the time that it usually needs.
  /// Gives whether it was still running then.
  bool strike() {
    const Command warm{"warm", formatted("{}.json", kernel_count), "-j2"};
    const std::array<std::pair<Command, Environment>, 5> victims{
        {{warm, {}},
         {warm, server_.environment({{"FUSEJIT_CACHE_SIZE", "2M"}})},  // Fetches, and evicts.
         {packing(kernel_count), server_.environment()},
         {packing(kernel_count - 1), server_.environment()},
         {{"cache", "prune", "--max-size", "1M"}, {}}}};
    const std::size_t choice = random_() % victims.size();
    auto [command, environment] = victims.at(choice);
    command.insert(command.begin(), build_folder() / "../fusejit");
    Process victim(command, sandbox(scratch_, environment), scratch_.path());
    auto& span = spans_.try_emplace(choice, 20ms).first->second;
    std::this_thread::sleep_for(span * std::uniform_real_distribution()(random_));
    victim.signal(SIGKILL);
    const bool landed = victim.wait().code == -SIGKILL;
    span *= landed ? 1.1 : 0.7;
    for (const std::string& file : leftovers()) {
      if (file.ends_with(".tmp")) unfinished.insert(file);
    }
    return landed;
  }

  /// What is there is whole and right; what is not is a plain miss.
  void read() {
    CHECK(bundles_.contains(slurp(bundle_)));
    for (const Entry& right : entries_) {
      for (const Entry& found : cache_.find(right.key)) {
        CHECK(found.binary.cubin == right.binary.cubin);
        ++entries_read;
      }
    }
  }

  void launch(int n) const {
    Config config = server_.config(scratch_.config());
    config.compile = CompileMode::off;
    Engine(config).kernel(source(), "k", {{"N", n % kernel_count}}).launch({}, nullptr);
  }

  /// Nothing is asked for but the same commands, run to their ends.
  void check_recovery() const {
    CHECK_EQ(run_cli(scratch_, packing(kernel_count)).code, 0);
    CHECK_EQ(run_cli(scratch_, {"cache", "prune", "--max-size", "1M"}).code, 0);
    CHECK_EQ(join(leftovers(), "\n"), "");
    CHECK_HAS(run_cli(scratch_, {"cache", "verify"}).out, " 0 damaged, 0 leftover");
    std::uint64_t used = 0;
    for (const StoredFile& file : cache_.files()) used += file.footprint();
    CHECK_EQ(cache_.usage(), used);
    for (const auto& item : fs::recursive_directory_iterator(scratch_ / "cache")) {
      if (parse_digest(item.path().filename().string())) CHECK_FALSE(fs::is_empty(item));
    }
  }

  std::set<std::string> unfinished;
  int entries_read = 0;

 private:
  static Command packing(int count) {
    return {"pack", formatted("{}.json", count), "-j2", "-o", "k.fjb"};
  }

  std::vector<std::string> leftovers() const {
    std::vector<std::string> found;
    for (const fs::path& file : scratch_.files("")) {
      if (!contains(" .json .fjb .fjk ", formatted(" {} ", file.extension().string())) &&
          file.filename() != "usage")
        found.push_back(file);
    }
    return found;
  }

  const RedisServer server_;
  const Scratch scratch_;
  const fs::path bundle_ = scratch_ / "k.fjb";
  const DiskCache cache_{scratch_ / "cache", UINT64_MAX};
  std::set<std::string> bundles_;
  std::vector<Entry> entries_;
  std::map<std::size_t, std::chrono::duration<double>> spans_;
  std::mt19937 random_{9};
};

}  // namespace

TEST_CASE("stress: SIGKILL during warm and pack and prune with readers running") {
  Campaign campaign;
  const int kills = short_or_long(40, 1000);
  const int launches = stand_in::launches();
  std::atomic<bool> is_over = false;
  const std::string warnings = stderr_of([&] {
    in_threads(3, [&](int role) {
      if (role == 0) {
        const std::shared_ptr<void> ending(nullptr, [&](void*) { is_over = true; });
        for (int landed = 0; landed < kills;) landed += campaign.strike() ? 1 : 0;
      }
      for (int n = 0; !is_over; std::this_thread::sleep_for(role == 1 ? 5ms : 50ms))
        role == 1 ? campaign.read() : campaign.launch(n++);
    });
  });
  CHECK_EQ(warnings, "");
  CHECK_GT(campaign.entries_read, 0);
  CHECK_GT(stand_in::launches(), launches);
  campaign.check_recovery();
  MESSAGE(kills, " kills, which caught ", campaign.unfinished.size(), " files unfinished");
}

}  // namespace fusejit::test
