#include "deploy/pack.hpp"

#include "runtime/engine_state.hpp"
#include "support/error.hpp"

namespace fusejit {

bool demand_local_compiler(Config& config) {
  try {
    find_toolchain(config.nvrtc);
  } catch (const Error&) {
    return false;
  }
  config.exact_compiler = true;
  return true;
}

Outcome pack_one(Fetcher& fetcher, const Job& job) {
  using enum Outcome::Status;
  try {
    Fetcher::Fetched fetched = fetcher.fetch(job.request(), job.planner());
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

void check_bundle_path(const fs::path& path) {
  std::error_code error;
  if (!is_folder(fs::absolute(path, error).parent_path())) {
    reject("cannot write {}: its folder does not exist", path.string());
  }
  if (!fs::exists(path, error)) return;
  const bool replaceable = is_file(path) && (path.extension() == ".fjb" ||
                                             fs::is_empty(path, error) || Bundle::is_bundle(path));
  if (!replaceable) reject("{} exists and is not a bundle; choose another name", path.string());
}

std::size_t write_bundle(const fs::path& path, std::vector<std::string> entries,
                         const Manifest& manifest, const std::string& writer) {
  const std::string bytes = Bundle::encode(std::move(entries), manifest.to_json(), writer);
  save_file(path, bytes, Durability::flushed);
  return bytes.size();
}

WarmReport pack(Config config, const Manifest& manifest, const fs::path& path,
                const WarmOptions& options) {
  check_bundle_path(path);
  Manifest packed = ManifestAccess::without_archs(manifest);
  for (const Arch arch : choose_archs(options.archs, manifest)) ManifestAccess::add(packed, arch);
  packed.to_json();  // Fails now, rather than after the compiles, if it cannot be written down.

  demand_local_compiler(config);
  const Engine engine(config);
  const std::vector<Job> jobs = jobs_for(packed, ManifestAccess::archs(packed));
  std::vector<Outcome> outcomes(jobs.size());
  in_parallel(jobs.size(), worker_count(options.jobs),
              [&](std::size_t i) { outcomes[i] = pack_one(state_of(engine).fetcher, jobs[i]); });
  WarmReport report = summarise(jobs, outcomes);
  if (report.failures.empty()) write_bundle(path, entries_of(outcomes), packed, this_writer());
  return report;
}

}  // namespace fusejit
