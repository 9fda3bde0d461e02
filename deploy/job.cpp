#include "deploy/job.hpp"

#include <set>

#include "runtime/driver.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {
namespace {

std::vector<Arch> archs_of_gpus() {
  std::set<Arch> present;
  try {
    for (const Device& device : Driver::get().devices) present.insert(device.arch);
  } catch (const Error& error) {
    reject("name an architecture, as in --arch sm_90: there is no GPU to ask ({})", error.what());
  }
  return {present.begin(), present.end()};
}

/// Its items, with the graphs that any stands for in its place. Each is there once.
auto items_to_build(const Manifest& manifest) {
  auto items = ManifestAccess::items(manifest);
  Manifest graphs;
  for (const auto& [identity, item] : ManifestAccess::items(manifest)) {
    if (item->op == nullptr || !item->op->graphs) continue;
    for (const std::string& text : item->op->graphs(Spec(*item->op, item->program.params)))
      graphs.add_graph(text);
    items.erase(identity);
  }
  items.insert(ManifestAccess::items(graphs).begin(), ManifestAccess::items(graphs).end());
  return items;
}

}  // namespace

Planner Job::planner() const {
  return [item = item, variant = variant](Arch target) {
    if (item->op == nullptr) return item->program;
    return Spec(*item->op, item->program.params).plan(variant, target);
  };
}

std::string Job::describe() const {
  const Program program = planner()(arch);
  const std::string how =
      !program.builtin
          ? ""
          : " (" + (program.variant.empty() ? program.entry : to_text(program.variant)) + ')';
  return formatted("{}{} for {}", program.describe(), how, program.target(arch).name());
}

std::vector<Job> jobs_for(const Manifest& manifest, const std::vector<Arch>& archs) {
  std::vector<Job> jobs;
  for (const auto& [identity, item] : items_to_build(manifest)) {
    for (const Arch arch : archs) {
      if (item->op == nullptr) {
        jobs.push_back({item, {}, arch});
        continue;
      }
      for (const Spec::Variant variant : Spec(*item->op, item->program.params).variants(arch))
        jobs.push_back({item, variant, arch});
    }
  }
  return jobs;
}

std::vector<Arch> parse_archs(const std::vector<std::string>& lists) {
  std::set<Arch> archs;
  for (const std::string& list : lists) {
    const std::vector<Arch> named = list == "native" ? archs_of_gpus() : Arch::parse_list(list);
    archs.insert(named.begin(), named.end());
  }
  return {archs.begin(), archs.end()};
}

std::vector<Arch> choose_archs(const std::vector<std::string>& named, const Manifest& manifest) {
  if (!named.empty()) return parse_archs(named);
  if (auto listed = ManifestAccess::archs(manifest); !listed.empty()) return listed;
  if (manifest.size() > 0 && ManifestAccess::items(manifest).empty()) return {};
  return archs_of_gpus();
}

Outcome warm_one(Fetcher& fetcher, const Job& job) {
  using enum Outcome::Status;
  try {
    auto [entry, was_compiled, not_stored, publication] =
        fetcher.fetch(job.request(), job.planner());
    const Store* remote = fetcher.stores().remote();
    if (remote != nullptr && !was_compiled && publication == Publication::not_wanted)
      publication = remote->publish(entry).publication;
    // With the disk cache off, the remote is the place to keep it.
    const bool is_kept_remotely =
        fetcher.stores().disk() == nullptr &&
        (publication == Publication::done || publication == Publication::already_there);
    if (!not_stored.empty() && !is_kept_remotely)
      return {failed, "it cannot be stored: " + not_stored, publication};
    return {was_compiled ? compiled : cached, "", publication};
  } catch (const std::exception& error) {
    return {failed, error.what()};
  }
}

std::size_t mark_evicted(Fetcher& fetcher, const std::vector<Job>& jobs,
                         std::vector<Outcome>& outcomes) {
  std::size_t evicted = 0;
  for (std::size_t i = 0; fetcher.stores().disk() != nullptr && i < jobs.size(); ++i) {
    if (outcomes[i].status == Outcome::Status::failed) continue;
    const Request request = jobs[i].request();
    if (fetcher.stores().holds(request.key)) continue;
    const auto substitute = fetcher.substitute_for(request, jobs[i].planner());
    if (substitute && fetcher.stores().holds(substitute->key)) continue;
    outcomes[i] = {Outcome::Status::failed, "it was evicted to make room; raise FUSEJIT_CACHE_SIZE",
                   outcomes[i].publication};
    ++evicted;
  }
  return evicted;
}

void summarise(const std::vector<Job>& jobs, const std::vector<Outcome>& outcomes,
               WarmReport& report) {
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    if (outcomes[i].status == Outcome::Status::failed) {
      report.failures.push_back({jobs[i].describe(), outcomes[i].message});
    } else {
      ++(outcomes[i].status == Outcome::Status::compiled ? report.compiled : report.cached);
    }
    if (outcomes[i].publication == Publication::done) ++report.published;
    if (outcomes[i].publication == Publication::failed) ++report.unpublished;
  }
}

}  // namespace fusejit
