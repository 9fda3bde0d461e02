#include <map>

#include "cli/cache_access.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/remote_survey.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

void add_remote(Json& report, std::vector<std::vector<std::string>>& rows) {
  const Config config = Config::from_environment();
  report["remote"] = nullptr;
  if (config.remote.empty()) return;
  const RemoteCache remote(config);
  const RemoteSurvey found = survey(remote);
  report["remote"] = {{"url", remote.name()},
                      {"error", found.error},
                      {"kernel_count", found.kernel_count},
                      {"bytes", found.bytes},
                      {"complete", found.is_complete}};
  rows.push_back({"remote", formatted("{}: {}", remote.name(),
                                      found.error.empty() ? found.contents() : found.error)});
}

}  // namespace

int cache_stats(bool json) {
  const DiskCache cache = open_cache();
  std::size_t kernels = 0;
  std::uint64_t bytes = 0, footprint = 0;
  double compile_seconds = 0;
  std::map<std::string, std::map<std::string, std::size_t>> counts{
      {"op", {}}, {"arch", {}}, {"compiler", {}}};
  const auto damaged = read_all(cache, [&](const StoredFile& file, const Entry& entry) {
    ++kernels;
    bytes += file.bytes;
    footprint += file.footprint();
    if (entry.compile_time)
      compile_seconds += std::chrono::duration<double>(*entry.compile_time).count();
    ++counts["op"][std::string(entry.key["name"])];
    ++counts["arch"][std::string(entry.key["arch"])];
    ++counts["compiler"][entry.binary.compiler.name()];
  });
  const std::uint64_t cap = cache.capacity() == UINT64_MAX ? 0 : cache.capacity();

  Json report{{"folder", cache.folder()},          {"kernel_count", kernels},
              {"damaged_count", damaged.size()},   {"bytes", bytes},
              {"disk_bytes", footprint},           {"cap_bytes", cap},
              {"compile_seconds", compile_seconds}};
  std::vector<std::vector<std::string>> rows{
      {"folder", cache.folder()},
      {"kernels", std::to_string(kernels) +
                      (damaged.empty() ? "" : formatted(", and {} damaged", damaged.size()))},
      {"on disk", formatted("{} of {}", format_size(footprint), format_size(cap))},
      {"compile time", formatted("{:.1f} s", compile_seconds)}};
  for (const auto& [group, by_name] : counts) {
    report["by_" + group] = nlohmann::json(by_name);
    for (const auto& [name, count] : by_name)
      rows.push_back({formatted("{} {}", group, name), std::to_string(count)});
  }
  add_remote(report, rows);
  json ? print_json(report) : print_table(rows);
  return exit_success;
}

}  // namespace fusejit::cli
