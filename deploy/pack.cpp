#include "deploy/pack.hpp"

#include "deploy/bundle_output.hpp"
#include "deploy/extensions.hpp"
#include "runtime/settings.hpp"
#include "support/error.hpp"
#include "support/parallel.hpp"

namespace fusejit {
namespace {

Fetched fetch_for_packing(Fetcher& fetcher, const Job& job) try {
  return fetcher.fetch(job.request(), job.planner());
} catch (const Error& error) {
  if (!fetcher.holds_only_unsigned(job.request())) throw;
  fail(error.kind(), "what was fetched unsigned is never packed, and {}", error.what());
}

}  // namespace

Config for_packing(Config config) {
  if (std::exchange(config.remote_run_unsigned_code, false) && config.remote_secret.empty())
    config.remote.clear();
  try {
    find_toolchain(config.nvrtc);
  } catch (const Error&) {
    return config;
  }
  config.exact_compiler = true;
  return config;
}

Outcome pack_one(Fetcher& fetcher, const Job& job) {
  using enum Outcome::Status;
  try {
    Fetched fetched = fetch_for_packing(fetcher, job);
    Entry entry{std::move(fetched.entry.key), std::move(fetched.entry.binary)};
    entry.binary.log.clear();
    return {fetched.compiled ? compiled : cached, entry.encode(), fetched.publication};
  } catch (const std::exception& error) {
    return {failed, error.what()};
  }
}

std::vector<std::string> entries_of(std::vector<Outcome>& outcomes) {
  std::vector<std::string> entries;
  for (Outcome& outcome : outcomes) entries.push_back(std::move(outcome.message));
  return entries;
}

WarmReport pack(const Config& config, Manifest manifest, const fs::path& path,
                const WarmOptions& options, Existing existing) {
  const BundleOutput output(path);
  if (existing == Existing::extended && Bundle::is_bundle(path))
    manifest.add(manifest_of(Bundle(path)));
  Manifest packed = ManifestAccess::without_archs(manifest);
  for (const Arch arch : choose_archs(options.archs, manifest)) ManifestAccess::add(packed, arch);
  packed.to_json();  // Fails now, rather than after the compiles, if it cannot be written down.

  const Config packing = for_packing(settled(config));
  Tally tally;
  Fetcher fetcher(packing, tally, {});
  const std::vector<Job> jobs = jobs_for(packed, ManifestAccess::archs(packed));
  WarmReport report;  // Extensions come first, since the compiles could evict them.
  std::vector<std::string> entries = pack_extensions(fetcher.stores(), packed, report);
  std::vector<Outcome> outcomes(jobs.size());
  in_parallel(jobs.size(), worker_count(options.jobs),
              [&](std::size_t i) { outcomes[i] = pack_one(fetcher, jobs[i]); });
  summarise(jobs, outcomes, report);
  std::ranges::move(entries_of(outcomes), std::back_inserter(entries));
  if (report.failures.empty()) output.write(std::move(entries), packed, this_writer());
  return report;
}

}  // namespace fusejit
