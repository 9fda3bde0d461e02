// How the stores scale: a disk hit, `cache ls` and `cache prune` as the cache grows, and opening a
// large bundle. The entries are copies of one real kernel under made-up keys. Needs no GPU.
#include <cstdio>
#include <cstdlib>

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "deploy/job.hpp"
#include "measure.hpp"
#include "runtime/engine_state.hpp"
#include "support/process.hpp"

namespace {

using namespace fusejit;

Entry numbered(Entry entry, int number) {
  std::vector<Field> fields = entry.key.fields();
  fields.push_back({"param number", std::to_string(number)});
  entry.key = Key(fields);
  return entry;
}

double seconds_to_run(std::vector<const char*> arguments) {
  const fs::path command = fs::read_symlink("/proc/self/exe").parent_path() / "../fusejit";
  arguments.insert(arguments.begin(), "fusejit");
  arguments.push_back(nullptr);
  const Stopwatch watch;
  if (fork() == 0) {
    dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
    execv(command.c_str(), const_cast<char**>(arguments.data()));
    _exit(1);
  }
  int status = -1;
  wait(&status);
  if (status != 0) throw std::runtime_error("the command failed");
  return watch.milliseconds() / 1000;
}

/// The median time of `fetch` over entries spread through `count` of them, in milliseconds.
double time_fetches(const Entry& entry, int count, const std::function<void(const Key&)>& fetch) {
  std::vector<double> times;
  for (int i = 0; i < 1001; ++i) {
    const Key key = numbered(entry, i * 7919 % count).key;
    const Stopwatch watch;
    fetch(key);
    times.push_back(watch.milliseconds());
  }
  return median(times);
}

void measure_cache(const fs::path& folder, const Entry& entry, int count) {
  const DiskCache cache(folder, UINT64_MAX);
  for (int i = 0; i < count; ++i) cache.put(numbered(entry, i));
  sync();
  const double hit = time_fetches(entry, count, [&](const Key& key) {
    if (cache.find(key).empty()) throw std::runtime_error("a miss");
  });
  setenv("FUSEJIT_CACHE_DIR", folder.c_str(), 1);
  const double ls = seconds_to_run({"cache", "ls"});
  const double prune = seconds_to_run({"cache", "prune", "--max-size", "0"});
  std::printf("%7d entries: hit %5.1f us, ls %6.3f s, prune all %6.3f s\n", count, 1000 * hit, ls,
              prune);
}

void measure_bundle(const fs::path& path, const Entry& entry, int count) {
  std::vector<std::string> entries;
  for (int i = 0; i < count; ++i) entries.push_back(numbered(entry, i).encode());
  save_file(path, Bundle::encode(std::move(entries), "", ""), Durability::flushed);
  const double time = time_fetches(entry, count, [&](const Key& key) {
    const Bundle bundle(path);
    bundle.entry(bundle.rows(key.id()).at(0));
  });
  std::printf("%7d kernels in a bundle: open and fetch one %.3f ms\n", count, time);
}

}  // namespace

int main() try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::string folder = fs::temp_directory_path() / "fusejit-bench-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) fail_io("create", folder);
  const Engine engine({.cache_size = 0});
  const Job job = jobs_for(Manifest().add_op("rms_norm hidden=4096 dtype=bf16"), {{90}}).at(0);
  const Entry entry = state_of(engine).fetcher.fetch(job.request(), job.planner()).entry;

  measure_bundle(folder + "/large.fjb", entry, 10'000);
  for (const int count : {100, 1'000, 10'000, 100'000})
    measure_cache(folder + "/cache", entry, count);
  fs::remove_all(folder);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
