#include "runtime/fetcher.hpp"

#include <algorithm>

#include "jit/compiler.hpp"
#include "runtime/miss_report.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/process.hpp"

namespace fusejit {

void DriverLimit::check(const Toolchain& toolchain) const {
  if (!admits(toolchain.id)) {
    fail(ErrorKind::no_compiler,
         "the driver supports CUDA {0} and cannot run what {1} ({2}) builds. Upgrade the driver, "
         "or install NVRTC {0} (pip install nvidia-cuda-nvrtc-cu{0}) and set FUSEJIT_NVRTC to it",
         cuda_major, toolchain.id.name(), toolchain.library.string());
  }
}

Fetcher::Fetcher(const Config& config, Tally& tally, Observer observer)
    : config_(config), tally_(tally), observer_(std::move(observer)), bundles_(config.bundles) {
  if (config.cache_size > 0 && !config.cache_dir.empty()) {
    disk_.emplace(config.cache_dir, config.cache_size);
  }
  if (!config.remote.empty()) remote_.emplace(config);
}

const Toolchain& Fetcher::toolchain() {
  const ForkBarrier barrier;
  const std::scoped_lock lock(toolchain_mutex_);
  if (!toolchain_) toolchain_ = find_toolchain(config_.nvrtc);
  return *toolchain_;
}

bool Fetcher::trusts(const Entry& entry) const {
  return !entry.is_unverified ||
         (config_.remote_run_unsigned_code && config_.remote_secret.empty());
}

bool Fetcher::holds_only_unsigned(const Request& request) const {
  const std::vector<Entry> builds = disk_ ? disk_->find(request.key.id()) : std::vector<Entry>{};
  return !builds.empty() &&
         std::ranges::none_of(builds, [&](const Entry& entry) { return trusts(entry); });
}

/// Prefers this machine's compiler, then the newest. A lone build is taken without looking for
/// NVRTC at all.
std::optional<Entry> Fetcher::choose(std::vector<Entry> builds, bool builtin, DriverLimit limit) {
  std::erase_if(builds, [&](const Entry& entry) {
    return !limit.admits(entry.binary.compiler) || !trusts(entry);
  });
  if (builds.empty()) return std::nullopt;
  if (builds.size() == 1 && !config_.exact_compiler) return std::move(builds[0]);

  std::optional<CompilerId> local;
  try {
    local = toolchain().id_for(builtin);
  } catch (const Error&) {
    if (config_.exact_compiler) throw;
  }
  const auto best = std::ranges::max_element(builds, {}, [&](const Entry& entry) {
    const CompilerId& compiler = entry.binary.compiler;
    return std::tuple(compiler == local, compiler.major, compiler.minor);
  });
  if (config_.exact_compiler && best->binary.compiler != local) return std::nullopt;
  return std::move(*best);
}

std::optional<Fetcher::Fetched> Fetcher::find(const Request& request, DriverLimit limit,
                                              Stores stores) {
  if (!request.program.untracked.empty()) return std::nullopt;
  if (auto entry = choose(bundles_.find(request.key.id()), request.program.builtin, limit)) {
    ++tally_.bundle_hits;
    return Fetched{std::move(*entry)};
  }
  if (disk_ && stores >= Stores::local) {
    if (auto entry = choose(disk_->find(request.key.id()), request.program.builtin, limit)) {
      ++tally_.disk_hits;
      return Fetched{std::move(*entry)};
    }
  }
  if (!remote_ || stores != Stores::all) return std::nullopt;
  return take_remote(request, remote_->find(request.key), limit);
}

/// Copies the best of the remote's builds to the disk.
std::optional<Fetcher::Fetched> Fetcher::take_remote(const Request& request,
                                                     std::vector<Entry> builds, DriverLimit limit) {
  auto entry = choose(std::move(builds), request.program.builtin, limit);
  if (!entry) return std::nullopt;
  ++tally_.remote_hits;
  log::info("fetched {} from {}", request.describe(), remote_->name());
  std::string not_stored = store(*entry);
  return Fetched{std::move(*entry), false, std::move(not_stored), Publication::already_there};
}

std::optional<Fetcher::Fetched> Fetcher::find_older(const Request& request, const Planner& plan,
                                                    DriverLimit limit, Stores stores) {
  for (const Arch older : request.program.target(request.arch).runnable()) {
    if (older.number == request.arch.number) continue;
    if (auto found = find(Request(plan(older), older), limit, stores)) return found;
  }
  return std::nullopt;
}

std::optional<Fetcher::Fetched> Fetcher::find_runnable(const Request& request, const Planner& plan,
                                                       DriverLimit limit) {
  auto found = find(request, limit, Stores::all);
  return found ? std::move(found) : find_older(request, plan, limit, Stores::all);
}

bool Fetcher::holds(const Request& request) const {
  return bundles_.holds(request.key.id()) || (disk_ && !disk_->files(request.key.id()).empty());
}

Entry Fetcher::build(const Request& request, DriverLimit limit) {
  const Toolchain& tools = toolchain();
  limit.check(tools);
  Entry entry{request.key, {}};
  const Stopwatch watch;
  try {
    entry.binary = compile(tools, request.program, request.arch);
  } catch (const Error&) {
    ++tally_.failed_compiles;
    tally_.compile_nanoseconds += watch.elapsed().count();
    throw;
  }
  ++tally_.compiles;
  tally_.compile_nanoseconds += watch.elapsed().count();
  entry.compile_time = std::chrono::duration_cast<std::chrono::microseconds>(watch.elapsed());
  entry.sources.push_back({std::string(preamble_name), request.program.preamble()});
  for (const SourceFile& file : *request.program.files)
    entry.sources.push_back({file.name, file.text});
  log::info("compiled {} in {:.0f} ms", request.describe(), watch.milliseconds());
  if (!entry.binary.log.empty()) log::info("{}", entry.binary.log);
  return entry;
}

std::string Fetcher::store(const Entry& entry) const {
  if (config_.cache_size == 0) return "the disk cache is off (FUSEJIT_CACHE_SIZE is 0)";
  if (!disk_) return "there is no cache folder; set FUSEJIT_CACHE_DIR or HOME";
  try {
    disk_->put(entry);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

void Fetcher::warn_once_if_not_stored(const std::string& why) {
  if (!why.empty() && config_.cache_size > 0 && !warned_of_disk_.exchange(true))
    log::warn("kernels are not kept on disk for the next process: {}", why);
}

Fetcher::Fetched Fetcher::fetch(const Request& request, DriverLimit limit) {
  const ForkBarrier barrier;
  auto found = find(request, limit, Stores::all);
  return found ? std::move(*found) : compile_once(request, limit);
}

/// Compiles, unless another process turns out to have done so while this one waited its turn: first
/// on this machine, and then in the fleet.
Fetcher::Fetched Fetcher::compile_once(const Request& request, DriverLimit limit) {
  if (!request.program.untracked.empty())
    return {build(request, limit), true, request.program.untracked};
  std::optional<FileLock> turn;
  if (disk_) {
    turn.emplace(disk_->lock(request.key.id(), config_.lock_timeout));
    if (auto found = find(request, limit, Stores::local)) return std::move(*found);
    if (turn->status() == FileLock::Status::timed_out) {
      log::info("no longer waiting for another process to compile {}", request.describe());
    }
  }
  RemoteCache::Lease lease;
  if (remote_) {
    std::optional<Fetched> found;
    lease = remote_->await_turn(request.key, [&](std::vector<Entry> builds) {
      found = take_remote(request, std::move(builds), limit);
      return found.has_value();
    });
    if (found) return std::move(*found);
  }
  Fetched fetched{build(request, limit), true};
  fetched.not_stored = store(fetched.entry);
  if (remote_) fetched.publication = remote_->publish(fetched.entry);
  return fetched;
}

std::string Fetcher::explain_miss(const Request& request, DriverLimit limit) const {
  std::vector<Entry> builds = bundles_.find(request.key.id());
  if (builds.empty() && holds_only_unsigned(request))
    return request.describe() + " is stored only as fetched from a remote without a secret";
  if (builds.empty() && disk_) builds = disk_->find(request.key.id());
  if (builds.empty() && remote_) builds = remote_->find(request.key);
  if (!builds.empty()) {
    const CompilerId& compiler = builds[0].binary.compiler;
    return formatted(
        "{} is stored only as built by {}, {}", request.describe(), compiler.name(),
        limit.admits(compiler)
            ? "and FUSEJIT_EXACT_COMPILER asks for this machine's NVRTC"
            : formatted("which the driver cannot run. Upgrade the driver, or build with NVRTC {}",
                        limit.cuda_major));
  }

  constexpr std::size_t most_recent = 2000;  // Keeps the search short in a huge cache.
  std::vector<Key> available = bundles_.keys();
  const std::vector<StoredFile> files = disk_ ? disk_->files() : std::vector<StoredFile>{};
  for (std::size_t i = files.size() - std::min(files.size(), most_recent); i < files.size(); ++i) {
    try {
      available.push_back(files[i].read().key);
    } catch (const Error& error) {
      log::debug("{}: {}", files[i].path.string(), error.what());
    }
  }
  std::string text = describe_miss(request, available, bundles_.first_file());
  for (const std::string& problem : bundles_.problems())
    text += "\n  A bundle was ignored: " + problem;
  if (remote_ && remote_->is_paused())
    text += formatted("\n  The remote cache {} has failed, and may have it", remote_->name());
  return text;
}

Entry Fetcher::resolve(const Request& request, const Planner& plan, DriverLimit limit) {
  const ForkBarrier barrier;
  try {
    Entry entry = find_or_compile(request, plan, limit);
    if (observer_) observer_(request);
    return entry;
  } catch (const Error& error) {
    if (observer_ && error.kind() != ErrorKind::compile) observer_(request);
    throw;
  }
}

Entry Fetcher::find_or_compile(const Request& request, const Planner& plan, DriverLimit limit) {
  const bool compiles_freely = config_.compile == CompileMode::on;
  auto found = find(request, limit, Stores::all);
  if (!found)
    found = find_older(request, plan, limit, compiles_freely ? Stores::bundles : Stores::all);
  if (found) return std::move(found->entry);

  bundles_.warn_if_stale();
  if (!compiles_freely) {
    const std::string miss = explain_miss(request, limit);
    if (config_.compile == CompileMode::off)
      fail(ErrorKind::not_cached, "compiling is off, and {}", miss);
    log::warn("{}", miss);
  }
  try {
    Fetched fetched = compile_once(request, limit);
    if (!request.program.untracked.empty()) {
      log::warn("{} is not cached, because {}", request.program.name, request.program.untracked);
    } else {
      warn_once_if_not_stored(fetched.not_stored);
    }
    return std::move(fetched.entry);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::no_compiler) throw;
    if (auto older = find_older(request, plan, limit, Stores::all)) return std::move(older->entry);
    fail(error.kind(), "{} is not cached, and {}", request.describe(), error.what());
  }
}

}  // namespace fusejit
