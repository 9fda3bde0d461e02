// `cache show` and `cache diff`.
#include <set>

#include "cli/cache_access.hpp"
#include "cli/listing.hpp"
#include "runtime/miss_report.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

/// The builds of the one kernel whose id starts with `prefix`, most recently used first.
std::vector<StoredFile> find_builds(const std::string& prefix) {
  const std::string digits = lower(trim(prefix));
  if (!is_hex(digits)) reject("'{}' is not an id; fusejit cache ls lists them", prefix);
  const DiskCache cache = open_cache();
  std::vector<StoredFile> files = cache.files_starting(digits);
  std::set<std::string> ids;
  for (const StoredFile& file : files) ids.insert(hex(file.id).substr(0, digits.size() + 12));
  if (ids.empty())
    fail(ErrorKind::not_cached, "no kernel in {} has an id that starts with {}",
         cache.folder().string(), digits);
  if (ids.size() > 1) {
    reject("{} ids start with {}, such as {} and {}; give more digits", ids.size(), digits,
           *ids.begin(), *ids.rbegin());
  }
  std::ranges::reverse(files);
  return files;
}

Entry read(const StoredFile& file) {
  return within(file.path.string(), [&] { return file.read(); });
}

std::string describe(const CompilerId& compiler) {
  if (!compiler.tool.empty()) return compiler.name();
  return formatted("{} (build {}{})", compiler.name(), compiler.build,
                   compiler.headers > 0 ? formatted(", headers {}", compiler.headers) : "");
}

void print_details(const StoredFile& file, const Entry& entry,
                   const std::vector<std::string>& others) {
  const Binary& binary = entry.binary;
  const auto& [registers, shared, local, spill] = binary.resources;
  std::vector<std::vector<std::string>> rows{{"id", hex(file.id)}};
  for (const auto& [label, value] : entry.key.fields()) rows.push_back({label, value});
  rows.push_back({"compiler", describe(binary.compiler)});
  for (const std::string& other : others) rows.push_back({"also built by", other});
  if (binary.compiler.tool.empty()) {
    rows.push_back({"symbol", binary.symbol});
    if (!binary.signature.empty()) rows.push_back({"signature", binary.signature});
    rows.push_back({"resources", formatted("{} registers, {} B shared, {} B local, {} B spilled",
                                           registers, shared, local, spill)});
    rows.push_back({"cubin", format_size(binary.cubin.size())});
  }
  if (entry.is_unverified) rows.push_back({"origin", "a remote, unsigned"});
  if (entry.compile_time)
    rows.push_back({"compile time", formatted("{} ms", entry.compile_time->count() / 1000)});
  rows.push_back({"last use", format_time(file.last_use)});
  rows.push_back({"path", file.path});
  print_table(rows);
  if (!binary.log.empty()) print_line('\n' + binary.log);
}

Json details_json(const StoredFile& file, const Entry& entry, bool with_sources) {
  Json json = Listed(entry, file.bytes, file.last_use).to_json();
  for (const auto& [label, value] : entry.key.fields()) json["key"][label] = value;
  json.update({{"compiler_build", entry.binary.compiler.build},
               {"symbol", entry.binary.symbol},
               {"signature", entry.binary.signature},
               {"cubin_bytes", entry.binary.cubin.size()},
               {"log", entry.binary.log},
               {"path", file.path}});
  json["compile_seconds"] = entry.compile_time
                                ? Json(std::chrono::duration<double>(*entry.compile_time).count())
                                : Json();
  if (with_sources) {
    json["sources"] = Json::object();
    for (const auto& [name, text] : entry.sources) json["sources"][name] = text;
  }
  return json;
}

void write_cubin(const fs::path& path, const std::string& cubin) {
  std::error_code error;
  if (fs::exists(path, error) &&
      !(is_file(path) && (path.extension() == ".cubin" || fs::is_empty(path, error)))) {
    reject("{} exists and is not a .cubin file; choose another name", path.string());
  }
  save_file(path, cubin, Durability::none);
}

}  // namespace

int cache_show(const ShowOptions& options) {
  std::optional<std::pair<StoredFile, Entry>> chosen;
  std::vector<std::string> others;
  for (const StoredFile& file : find_builds(options.id)) {
    Entry entry = read(file);
    if (!chosen && contains(describe(entry.binary.compiler), options.compiler)) {
      chosen.emplace(file, std::move(entry));
    } else {
      others.push_back(describe(entry.binary.compiler));
    }
  }
  if (!chosen)
    reject("no build matches '{}'; it was built by {}", options.compiler, join(others, " and "));
  const auto& [file, entry] = *chosen;

  if (!options.cubin.empty() && !entry.binary.compiler.tool.empty())
    reject("{} is an extension's host code, not a cubin", short_id(file.id));
  if (options.source && !options.json && entry.sources.empty())
    fail(ErrorKind::not_cached,
         "{} is stored without its source, as are precompiled files and entries from the remote",
         short_id(file.id));
  if (!options.cubin.empty()) write_cubin(options.cubin, entry.binary.cubin);
  if (options.json) {
    print_json(details_json(file, entry, options.source));
  } else if (options.source) {
    for (const auto& [name, text] : entry.sources)
      print_exactly(formatted("// ==== {} ====\n{}\n", name, text));
  } else {
    print_details(file, entry, others);
  }
  return exit_success;
}

int cache_diff(const std::string& left, const std::string& right, bool json) {
  const Key a = read(find_builds(left).front()).key;
  const Key b = read(find_builds(right).front()).key;
  Json list = Json::array();
  std::vector<std::vector<std::string>> rows{{"FIELD", short_id(a.id()), short_id(b.id())}};
  for (const auto& [label, in_a, in_b] : differences(a, b)) {
    list.push_back(
        {{"field", label}, {"a", in_a ? Json(*in_a) : Json()}, {"b", in_b ? Json(*in_b) : Json()}});
    rows.push_back({label, abridged(in_a), abridged(in_b)});
  }
  if (json) {
    print_json({{"a", hex(a.id())}, {"b", hex(b.id())}, {"differences", list}});
  } else {
    list.empty() ? print_line("they are the same kernel") : print_table(rows);
  }
  return exit_success;
}

}  // namespace fusejit::cli
