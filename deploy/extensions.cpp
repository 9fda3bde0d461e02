#include "deploy/extensions.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace fusejit {
namespace {

/// Why there is no build of it, and the cure.
std::string explain_absence(const Stores& stores, const Key& key, bool was_refused) {
  if (was_refused) return "it was left to torch's own build, which fusejit does not keep";
  for (const auto& [held, bundle, origin] : stores.bundles().extensions()) {
    if (held.id() == key.id() && origin != BundleSet::Origin::named) {
      return formatted(
          "{} has it, but was only found in a folder, and host code is taken only from a bundle "
          "that is named",
          bundle);
    }
  }
  const std::string why = stores.why_no_disk() + stores.why_not_loaded(key);
  return formatted(
      "it is in no cache and no named bundle{}. Only load() can build it, so run the program with "
      "this cache first; or, if it is no longer used, delete it from the manifest",
      why.empty() ? "" : ", and " + why);
}

/// One build for each set of tools, with the disk's in place of a bundle's. Throws if there is
/// none.
std::vector<Entry> builds_of(const Stores& stores, const ManifestExtension& extension) {
  if (!extension.problem.empty()) {
    fail(ErrorKind::not_cached, "{}. To go without it, delete it from the manifest",
         extension.problem);
  }
  std::map<std::uint64_t, Entry> by_tools;
  bool was_refused = false;
  const auto take_from = [&](const Store& store) {
    for (Entry& entry : store.find(extension.key)) {
      was_refused = was_refused || entry.is_refusal;
      const std::uint64_t tools = compiler_tag(entry.binary.compiler);
      if (!entry.is_refusal) by_tools.insert_or_assign(tools, std::move(entry));
    }
  };
  take_from(BundleSet({extension.bundles.begin(), extension.bundles.end()}));
  for (const Stores::Member& member : stores.within({})) {
    if (member.tier != Tier::remote || by_tools.empty()) take_from(member.store);
  }
  if (by_tools.empty())
    fail(ErrorKind::not_cached, "{}", explain_absence(stores, extension.key, was_refused));
  std::vector<Entry> builds;
  for (auto& [tools, entry] : by_tools) builds.push_back(std::move(entry));
  return builds;
}

/// Calls `use` with each extension's builds. It may throw.
void for_each_extension(const Stores& stores, const Manifest& manifest, WarmReport& report,
                        const std::function<void(std::vector<Entry>)>& use) {
  for (const auto& [identity, extension] : ManifestAccess::extensions(manifest)) {
    try {
      use(builds_of(stores, *extension));
      ++report.cached;
    } catch (const Error& error) {
      const Key& key = extension->key;
      const std::string id = key.is_extension() ? " (" + hex(key.id()).substr(0, 12) + ')' : "";
      report.failures.push_back({formatted("extension {}{}", key["name"], id), error.what()});
    }
  }
}

}  // namespace

void warm_extensions(const Stores& stores, const Manifest& manifest, WarmReport& report) {
  for_each_extension(stores, manifest, report, [&](const std::vector<Entry>& builds) {
    const Key& key = builds.front().key;
    const auto is_here = [&] {
      return std::ranges::any_of(stores.within({.farthest = Tier::disk}), [&](const auto& member) {
        return std::ranges::count(member.store.find(key), false, &Entry::is_refusal) > 0;
      });
    };
    const bool needs_copy = !is_here();
    std::string not_stored = needs_copy ? stores.why_no_disk() : "";
    for (const Entry& build : builds) {
      if (needs_copy && stores.disk() != nullptr)
        not_stored = stores.disk()->publish(build).problem;
      if (stores.remote() == nullptr) continue;
      const Publication publication = stores.remote()->publish(build).publication;
      if (publication == Publication::done) ++report.published;
      if (publication == Publication::failed) ++report.unpublished;
      // With the disk cache off, the remote is the place to keep it.
      const bool is_kept =
          publication == Publication::done || publication == Publication::already_there;
      if (is_kept && stores.disk() == nullptr) not_stored.clear();
    }
    if (!not_stored.empty()) fail(ErrorKind::io, "it cannot be stored: {}", not_stored);
  });
}

void check_extensions(const Stores& stores, const Manifest& manifest, WarmReport& report) {
  for_each_extension(stores, manifest, report, [](const std::vector<Entry>&) {});
}

std::vector<std::string> pack_extensions(const Stores& stores, const Manifest& manifest,
                                         WarmReport& report) {
  std::vector<std::string> entries;
  for_each_extension(stores, manifest, report, [&](std::vector<Entry> builds) {
    for (Entry& build : builds) {
      build.binary.log.clear();
      entries.push_back(Entry{std::move(build.key), std::move(build.binary)}.encode());
    }
  });
  return entries;
}

}  // namespace fusejit
