// The subcommands that delete: `cache verify --repair`, `cache prune` and `cache clear`. They go
// through DiskCache, which knows only the files that fusejit writes.
#include "cli/cache_access.hpp"
#include "cli/listing.hpp"
#include "deploy/job.hpp"
#include "runtime/settings.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

/// A file that cannot be read shows no architecture, so it is left to `verify`.
bool is_built_for(const StoredFile& file, const std::vector<Arch>& archs) {
  try {
    return archs.empty() || is_for(file.read().key, archs);
  } catch (const Error&) {
    return false;
  }
}

/// It may be lower than a cap can be, if it has its unit and leaves room for the smallest entry.
std::uint64_t parse_goal(const std::string& text) {
  const std::uint64_t bytes = parse_size(text);
  if (!contains(lower(text), "k")) check_cache_size(bytes);
  if (bytes > 0 && bytes < 8 << 10)
    reject("{} would hold hardly a kernel; write 8K or more, like 512M or 10G, or 0", text);
  return bytes;
}

void remove_all(const DiskCache& cache, const std::vector<StoredFile>& files) {
  for (const StoredFile& file : files) DiskCache::remove(file);
  cache.sweep();
  cache.recount(DiskCache::Eviction::none);
}

int remove_and_report(const DiskCache& cache, const std::vector<StoredFile>& files,
                      const PruneOptions& options) {
  if (!options.dry_run) remove_all(cache, files);
  std::uint64_t bytes = 0;
  Json ids = Json::array();
  for (const StoredFile& file : files) {
    bytes += file.footprint();
    ids.push_back(hex(file.id));
    if (options.dry_run && !options.json) {
      print_line(
          formatted("would remove {}, last used {}", short_id(file.id), format_age(file.last_use)));
    }
  }
  if (options.json) {
    print_json({{"removed_count", files.size()},
                {"freed_bytes", bytes},
                {"dry_run", options.dry_run},
                {"ids", std::move(ids)}});
  } else {
    print_line(formatted("{} {}, {}", options.dry_run ? "would remove" : "removed",
                         counted(files.size(), "kernel"), format_size(bytes)));
  }
  return exit_success;
}

}  // namespace

int cache_prune(const PruneOptions& options) {
  if (!options.max_size && !options.older_than && options.archs.empty()) {
    reject("say what to prune: --max-size, --older-than or --arch");
  }
  const std::uint64_t goal =
      within("--max-size", [&] { return parse_goal(options.max_size.value_or("0")); });
  const std::chrono::duration<double> age =
      options.older_than ? parse_duration(*options.older_than) : std::chrono::milliseconds::min();
  const std::vector<Arch> archs = parse_archs(options.archs);

  const DiskCache cache = open_cache();
  const std::vector<StoredFile> all = cache.files();
  std::uint64_t total = 0;
  for (const StoredFile& file : all) total += file.footprint();
  const auto now = std::chrono::system_clock::now();
  std::vector<StoredFile> chosen;
  for (const StoredFile& file : all) {
    if (total <= goal || now - file.last_use <= age) break;
    if (!is_built_for(file, archs)) continue;
    chosen.push_back(file);
    total -= file.footprint();
  }
  return remove_and_report(cache, chosen, options);
}

int cache_clear(const PruneOptions& options) {
  const DiskCache cache = open_cache();
  return remove_and_report(cache, cache.files(), options);
}

int cache_verify(bool repair, bool json) {
  const DiskCache cache = open_cache();
  std::size_t intact = 0;
  const std::vector<Damaged> damaged =
      read_all(cache, [&](const StoredFile&, const Entry&) { ++intact; });
  const std::size_t litter = cache.litter().size();

  Json list = Json::array();
  std::vector<StoredFile> files;
  for (const auto& [file, problem] : damaged) {
    files.push_back(file);
    list.push_back({{"path", file.path}, {"problem", problem}});
    if (!json) print_line(formatted("damaged: {}: {}", file.path.string(), problem));
  }
  if (repair) remove_all(cache, files);
  const bool ok = damaged.empty() || repair;
  if (json) {
    print_json({{"ok", ok},
                {"intact_count", intact},
                {"damaged", list},
                {"leftover_count", litter},
                {"repaired", repair}});
  } else {
    const char* outcome = damaged.empty() && litter == 0 ? ""
                          : repair                       ? "; removed"
                                                         : "; --repair removes them";
    print_line(formatted("{} intact, {} damaged, {}{}", intact, damaged.size(),
                         counted(litter, "leftover file"), outcome));
  }
  return ok ? exit_success : exit_failure;
}

}  // namespace fusejit::cli
