#include "runtime/fetcher.hpp"

#include <algorithm>

#include "jit/compiler.hpp"
#include "runtime/miss_report.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/process.hpp"

namespace fusejit {

Fetcher::Fetcher(const Config& config, Tally& tally, Observer observer)
    : config_(config),
      tally_(tally),
      observer_(std::move(observer)),
      chooser_(config),
      bundles_(config.bundles) {
  if (config.cache_size > 0 && !config.cache_dir.empty()) {
    disk_.emplace(config.cache_dir, config.cache_size);
  }
  if (!config.remote.empty()) remote_.emplace(config);
}

bool Fetcher::holds_only_unsigned(const Request& request) const {
  const std::vector<Entry> builds = disk_ ? disk_->find(request.key.id()) : std::vector<Entry>{};
  return !builds.empty() &&
         std::ranges::none_of(builds, [&](const Entry& entry) { return chooser_.trusts(entry); });
}

std::optional<Fetcher::Fetched> Fetcher::find(const Request& request, DriverLimit limit,
                                              Stores stores, Stores shipped) {
  const Program& program = request.program;
  const Digest& id = request.key.id();
  if (!program.untracked.empty()) return std::nullopt;
  if (auto entry = chooser_.choose(bundles_.find(id), program, limit, shipped >= Stores::bundles)) {
    ++tally_.bundle_hits;
    return Fetched{std::move(*entry)};
  }
  if (disk_ && stores >= Stores::local) {
    if (auto entry = chooser_.choose(disk_->find(id), program, limit, shipped >= Stores::local)) {
      ++tally_.disk_hits;
      return Fetched{std::move(*entry)};
    }
  }
  if (!remote_ || stores != Stores::all) return std::nullopt;
  return take_remote(request, remote_->find(request.key), limit, shipped == Stores::all);
}

/// Copies the best of the remote's builds to the disk.
std::optional<Fetcher::Fetched> Fetcher::take_remote(const Request& request,
                                                     std::vector<Entry> builds, DriverLimit limit,
                                                     bool is_shipped) {
  auto entry = chooser_.choose(std::move(builds), request.program, limit, is_shipped);
  if (!entry) return std::nullopt;
  ++tally_.remote_hits;
  log::info("fetched {} from {}", request.describe(), remote_->name());
  std::string not_stored = store(*entry);
  return Fetched{std::move(*entry), false, std::move(not_stored), Publication::already_there};
}

std::optional<Fetcher::Fetched> Fetcher::find_older(const Request& request, const Planner& plan,
                                                    DriverLimit limit, Stores stores,
                                                    Stores shipped) {
  for (const Arch older : request.program.target(request.arch).runnable()) {
    if (older.number == request.arch.number) continue;
    if (auto found = find(Request(plan(older), older), limit, stores, shipped)) return found;
  }
  return std::nullopt;
}

std::optional<Fetcher::Fetched> Fetcher::find_runnable(const Request& request, const Planner& plan,
                                                       DriverLimit limit) {
  auto found = find(request, limit, Stores::all, Stores::all);
  return found ? std::move(found) : find_older(request, plan, limit, Stores::all, Stores::all);
}

bool Fetcher::holds(const Request& request) const {
  return bundles_.holds(request.key.id()) || (disk_ && !disk_->files(request.key.id()).empty());
}

std::string Fetcher::why_not_loaded(const Key& key) const {
  const auto exposure = disk_ ? disk_->exposure(key.id()) : std::nullopt;
  return exposure ? exposure->message() : "";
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

std::optional<Request> Fetcher::substitute_for(const Request& request, const Planner& plan) {
  const Toolchain* tools = chooser_.toolchain_if_any();
  if (tools == nullptr) return std::nullopt;
  const Arch older = nearest_supported(*tools, request.program.target(request.arch));
  if (older.number == request.arch.number) return std::nullopt;
  return Request(plan(older), older);
}

Fetcher::Fetched Fetcher::fetch(const Request& request, const Planner& plan, DriverLimit limit) {
  const ForkBarrier barrier;
  if (auto found = find(request, limit, Stores::all, Stores::none)) return std::move(*found);
  try {
    return compile_once(request, limit);
  } catch (const Error& error) {
    const auto substitute =
        error.kind() == ErrorKind::no_compiler ? substitute_for(request, plan) : std::nullopt;
    if (!substitute) throw;
    return fetch(*substitute, plan, limit);
  }
}

/// Compiles, unless another process turns out to have done so while this one waited its turn: first
/// on this machine, and then in the fleet.
Fetcher::Fetched Fetcher::compile_once(const Request& request, DriverLimit limit) {
  if (!request.program.untracked.empty())
    return {build(request, limit), true, request.program.untracked};
  std::optional<FileLock> turn;
  if (disk_) {
    turn.emplace(disk_->lock(request.key.id(), config_.lock_timeout));
    if (auto found = find(request, limit, Stores::local, Stores::none)) return std::move(*found);
    if (turn->status() == FileLock::Status::timed_out) {
      log::info("no longer waiting for another process to compile {}", request.describe());
    }
  }
  RemoteCache::Lease lease;
  if (remote_) {
    std::optional<Fetched> found;
    lease = remote_->await_turn(request.key, [&](std::vector<Entry> builds) {
      found = take_remote(request, std::move(builds), limit, false);
      return found.has_value();
    });
    if (found) return std::move(*found);
  }
  Fetched fetched{build(request, limit), true};
  fetched.not_stored = store(fetched.entry);
  if (remote_) fetched.publication = remote_->publish(fetched.entry);
  return fetched;
}

std::string Fetcher::explain_miss(const Request& request, DriverLimit limit) {
  std::vector<Entry> builds = bundles_.find(request.key.id());
  if (const std::string why = why_not_loaded(request.key); !why.empty())
    return formatted("{} is not loaded: {}", request.describe(), why);
  if (builds.empty() && holds_only_unsigned(request))
    return request.describe() + " is stored only as fetched from a remote without a secret";
  if (builds.empty() && disk_) builds = disk_->find(request.key.id());
  if (builds.empty() && remote_) builds = remote_->find(request.key);
  if (!builds.empty()) {
    const CompilerId& compiler = builds[0].binary.compiler;
    if (chooser_.is_outdated(builds[0].binary, request.program,
                             config_.compile == CompileMode::off))
      return request.describe() +
             " may have been built from other headers than the toolkit now has";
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
  const Stores shipped = config_.compile == CompileMode::off ? Stores::all : Stores::bundles;
  auto found = find(request, limit, Stores::all, shipped);
  if (!found)
    found =
        find_older(request, plan, limit, compiles_freely ? Stores::bundles : Stores::all, shipped);
  if (found) {
    warn_once_if_not_stored(found->not_stored);
    return std::move(found->entry);
  }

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
    if (auto older = find_older(request, plan, limit, Stores::all, shipped))
      return std::move(older->entry);
    if (const auto substitute = substitute_for(request, plan))
      return find_or_compile(*substitute, plan, limit);
    fail(error.kind(), "{} is not cached, and {}", request.describe(), error.what());
  }
}

}  // namespace fusejit
