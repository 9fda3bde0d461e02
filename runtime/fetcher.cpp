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
      stores_(config, tally) {}

Lookup Fetcher::lookup_of(const Request& request, DriverLimit limit, Shipped shipped,
                          Tier farthest) {
  const auto choose = [this, &request, limit, shipped](std::vector<Entry> builds, Tier tier) {
    const bool is_shipped =
        shipped == Shipped::everything || (shipped == Shipped::bundles && tier == Tier::bundles);
    return chooser_.choose(std::move(builds), request.program, limit, is_shipped);
  };
  return {stores_, request.key, {.farthest = farthest}, choose};
}

std::optional<Fetched> Fetcher::find(const Request& request, DriverLimit limit, Shipped shipped,
                                     Tier farthest) {
  if (!request.program.untracked.empty()) return std::nullopt;
  return lookup_of(request, limit, shipped, farthest).find();
}

std::optional<Fetched> Fetcher::find_older(const Request& request, const Planner& plan,
                                           DriverLimit limit, Shipped shipped, Tier farthest) {
  for (const Arch older : request.program.target(request.arch).runnable()) {
    if (older.number == request.arch.number) continue;
    if (auto found = find(Request(plan(older), older), limit, shipped, farthest)) return found;
  }
  return std::nullopt;
}

std::optional<Fetched> Fetcher::find_runnable(const Request& request, const Planner& plan,
                                              DriverLimit limit) {
  auto found = find(request, limit, Shipped::everything);
  return found ? std::move(found) : find_older(request, plan, limit, Shipped::everything);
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
  entry.compile_time = tally_.count_compile(watch.elapsed());
  entry.sources.push_back({std::string(preamble_name), request.program.preamble()});
  for (const SourceFile& file : *request.program.files)
    entry.sources.push_back({file.name, file.text});
  log::info("compiled {} in {:.0f} ms", request.describe(), watch.milliseconds());
  if (!entry.binary.log.empty()) log::info("{}", entry.binary.log);
  return entry;
}

std::optional<Request> Fetcher::substitute_for(const Request& request, const Planner& plan) {
  const Toolchain* tools = chooser_.toolchain_if_any();
  if (tools == nullptr) return std::nullopt;
  const Arch older = nearest_supported(*tools, request.program.target(request.arch));
  if (older.number == request.arch.number) return std::nullopt;
  return Request(plan(older), older);
}

Fetched Fetcher::fetch(const Request& request, const Planner& plan, DriverLimit limit) {
  const ForkBarrier barrier;
  if (auto found = find(request, limit, Shipped::nothing)) return std::move(*found);
  try {
    return compile_once(request, limit);
  } catch (const Error& error) {
    const auto substitute =
        error.kind() == ErrorKind::no_compiler ? substitute_for(request, plan) : std::nullopt;
    if (!substitute) throw;
    return fetch(*substitute, plan, limit);
  }
}

/// Compiles, unless another process turns out to have done so while this one waited its turn.
Fetched Fetcher::compile_once(const Request& request, DriverLimit limit) {
  if (!request.program.untracked.empty())
    return {build(request, limit), true, request.program.untracked};
  Lookup lookup = lookup_of(request, limit, Shipped::nothing, Tier::remote);
  if (auto found = lookup.await_turn()) return std::move(*found);
  return lookup.keep(build(request, limit));
}

bool Fetcher::are_all_unsigned(const std::vector<Entry>& builds) const {
  return !builds.empty() &&
         std::ranges::none_of(builds, [&](const Entry& entry) { return chooser_.trusts(entry); });
}

bool Fetcher::holds_only_unsigned(const Request& request) const {
  return stores_.disk() != nullptr && are_all_unsigned(stores_.disk()->find(request.key));
}

/// Why a build that is stored, and trusted, was not chosen.
std::string Fetcher::explain_refusal(const Request& request, const Entry& build,
                                     DriverLimit limit) {
  if (chooser_.is_outdated(build.binary, request.program, config_.compile == CompileMode::off))
    return request.describe() + " may have been built from other headers than the toolkit now has";
  const CompilerId& compiler = build.binary.compiler;
  return formatted(
      "{} is stored only as built by {}, {}", request.describe(), compiler.name(),
      limit.admits(compiler)
          ? "and FUSEJIT_EXACT_COMPILER asks for this machine's NVRTC"
          : formatted("which the driver cannot run. Upgrade the driver, or build with NVRTC {}",
                      limit.cuda_major));
}

std::string Fetcher::explain_miss(const Request& request, DriverLimit limit) {
  if (const std::string why = stores_.why_not_loaded(request.key); !why.empty())
    return formatted("{} is not loaded: {}", request.describe(), why);
  for (const Stores::Member& member : stores_.within({})) {
    const std::vector<Entry> builds = member.store.find(request.key);
    if (are_all_unsigned(builds))
      return request.describe() + " is stored only as fetched from a remote without a secret";
    if (!builds.empty()) return explain_refusal(request, builds[0], limit);
  }

  const BundleSet& bundles = stores_.bundles();
  std::vector<Key> available = bundles.keys();
  std::ranges::move(stores_.recent_keys(), std::back_inserter(available));
  return describe_miss(request, available, bundles) + describe_unread(stores_);
}

Entry Fetcher::resolve(const Request& request, const Planner& plan, DriverLimit limit) {
  const ForkBarrier barrier;
  try {
    Entry entry = find_or_compile(request, plan, limit);
    if (observer_.kernel) observer_.kernel(request);
    return entry;
  } catch (const Error& error) {
    if (observer_.kernel && error.kind() != ErrorKind::compile) observer_.kernel(request);
    throw;
  }
}

Entry Fetcher::find_or_compile(const Request& request, const Planner& plan, DriverLimit limit) {
  const Shipped shipped =
      config_.compile == CompileMode::off ? Shipped::everything : Shipped::bundles;
  const Tier farthest_for_older = config_.compile == CompileMode::on ? Tier::bundles : Tier::remote;
  auto found = find(request, limit, shipped);
  if (!found) found = find_older(request, plan, limit, shipped, farthest_for_older);
  if (found) {
    stores_.warn_once_if_not_stored(found->not_stored);
    return std::move(found->entry);
  }

  stores_.bundles().warn_if_stale(this_writer());
  stores_.ask_leave_to_compile([&] { return explain_miss(request, limit); });
  try {
    Fetched fetched = compile_once(request, limit);
    if (!request.program.untracked.empty()) {
      log::warn("{} is not cached, because {}", request.program.name, request.program.untracked);
    } else {
      stores_.warn_once_if_not_stored(fetched.not_stored);
    }
    return std::move(fetched.entry);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::no_compiler) throw;
    if (auto older = find_older(request, plan, limit, shipped)) return std::move(older->entry);
    if (const auto substitute = substitute_for(request, plan))
      return find_or_compile(*substitute, plan, limit);
    fail(error.kind(), "{} is not cached, and {}", request.describe(), error.what());
  }
}

}  // namespace fusejit
