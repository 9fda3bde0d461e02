// `bundle ls`, `verify`, `merge` and `extract`.
#include <map>
#include <set>

#include "cli/bundle_contents.hpp"
#include "cli/listing.hpp"
#include "deploy/bundle_output.hpp"
#include "deploy/manifest_item.hpp"
#include "runtime/request.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

Bundle open(const fs::path& path) {
  return as_input([&] { return Bundle(path); });
}

template <class Visit>
void for_each_entry(const Bundle& bundle, Visit visit) {
  for (std::size_t i = 0; i < bundle.size(); ++i) visit(bundle.entry(bundle.row(i)), bundle.row(i));
}

/// Reads every byte of a bundle, and returns what is wrong with it.
std::vector<std::string> problems_of(const Bundle& bundle) {
  std::vector<std::string> problems;
  const auto attempt = [&](auto work) {
    try {
      work();
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
  };
  attempt([&] { manifest_of(bundle); });
  for (std::size_t i = 0; i < bundle.size(); ++i) {
    attempt([&] { bundle.entry(bundle.row(i)); });
    if (i > 0 && bundle.row(i).id < bundle.row(i - 1).id)
      problems.push_back(bundle.name() + ": its index is out of order");
  }
  return problems;
}

/// Letters, digits and underscores alone: a name from a bundle must not be able to spell a path.
std::string safe_name(std::string_view name) {
  std::string safe(name.substr(0, 60));
  std::ranges::replace_if(safe, [](char c) { return !is_word_char(c); }, ' ');
  return join(split(safe, " "), "_");
}

}  // namespace

int bundle_ls(const std::string& path, const ListOptions& options) {
  std::vector<Listed> kernels;
  const Bundle bundle = open(path);
  for_each_entry(bundle, [&](const Entry& entry, const Bundle::Row& row) {
    kernels.emplace_back(entry, row.size);
  });
  const BundleContents contents(bundle);
  print_listing(std::move(kernels), options, {{"extensions", contents.extensions}});
  if (!options.json && !contents.extensions.empty()) {
    print_line(formatted(
        "It holds {}. Host code is loaded only where this file is named, and not from a folder.",
        contents.describe()));
  }
  return exit_success;
}

int bundle_verify(const BundleOptions& options) {
  Json list = Json::array();
  bool all_good = true;
  for (const std::string& path : options.files) {
    std::vector<std::string> problems;
    BundleContents contents;
    std::string writer;
    try {
      const Bundle bundle(path);
      contents = BundleContents(bundle);
      writer = bundle.writer();
      problems = problems_of(bundle);
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
    const bool stale = !writer.empty() && writer != this_writer();
    all_good = all_good && problems.empty();
    list.push_back({{"bundle", path},
                    {"kernel_count", contents.kernel_count},
                    {"extensions", contents.extensions},
                    {"writer", writer},
                    {"stale", stale},
                    {"problems", problems}});
    if (options.json) continue;
    for (const std::string& problem : problems) print_line("damaged: " + problem);
    if (problems.empty()) print_line(formatted("{}: {}, intact", path, contents.describe()));
    if (stale)
      print_line(formatted("stale: packed by {0}; to rebuild it: fusejit pack {1} -o {1}", writer,
                           shell_word(path)));
  }
  if (options.json) print_json({{"ok", all_good}, {"bundles", list}});
  return all_good ? exit_success : exit_failure;
}

int bundle_merge(const BundleOptions& options) {
  const BundleOutput output(options.output);
  Manifest manifest;
  std::vector<std::string> entries;
  std::set<std::string> writers;
  std::size_t fewest_items = SIZE_MAX, fewest_archs = SIZE_MAX;
  for (const std::string& path : options.files) {
    const Bundle bundle = open(path);
    const Manifest own = manifest_of(bundle);
    manifest.add(own);
    if (const std::size_t items = ManifestAccess::items(own).size(); items > 0) {
      fewest_items = std::min(fewest_items, items);
      fewest_archs = std::min(fewest_archs, ManifestAccess::archs(own).size());
    }
    writers.insert(bundle.writer());
    for_each_entry(
        bundle, [&](const Entry& entry, const Bundle::Row&) { entries.push_back(entry.encode()); });
  }
  const std::size_t bytes =
      output.write(std::move(entries), manifest, join({writers.begin(), writers.end()}, " and "));
  const BundleContents contents{Bundle(options.output)};
  if (fewest_items < ManifestAccess::items(manifest).size() &&
      fewest_archs < ManifestAccess::archs(manifest).size()) {
    print_note(formatted(
        "some kernels may lack some architectures; to fill them in: fusejit pack {0} -o {0}",
        shell_word(options.output)));
  }
  if (options.json) {
    print_json({{"bundle", options.output},
                {"kernel_count", contents.kernel_count},
                {"extensions", contents.extensions},
                {"bytes", bytes}});
  } else {
    print_line(
        formatted("wrote {}: {}, {}", options.output, contents.describe(), format_size(bytes)));
  }
  return exit_success;
}

int bundle_extract(const BundleOptions& options) {
  const Bundle bundle = open(options.files.front());
  std::map<std::string, std::string> files{{"manifest.json", bundle.manifest()}};
  std::size_t archives = 0;
  for_each_entry(bundle, [&](const Entry& entry, const Bundle::Row& row) {
    const bool is_archive = entry.key.is_extension();
    archives += is_archive ? 1 : 0;
    files[formatted("{}.{}.{}-{:08x}.{}", short_id(row.id), safe_name(entry.key["name"]),
                    safe_name(entry.key["arch"]), row.compiler >> 32,
                    is_archive ? "zip" : "cubin")] = entry.binary.cubin;
  });

  const fs::path folder = options.output;
  std::error_code error;
  for (const auto& [name, bytes] : files) {
    const fs::path path = folder / name;
    if (!fs::exists(fs::symlink_status(path, error))) continue;
    if (!is_file(path) || fs::file_size(path, error) != bytes.size() ||
        read_file(path, bytes.size()) != bytes) {
      reject("{} exists with other contents; nothing was extracted", path.string());
    }
  }
  fs::create_directories(folder, error);
  if (error) fail(ErrorKind::io, "cannot create {}: {}", folder.string(), error.message());
  remove_abandoned_files(folder);
  Json names = Json::array();
  for (const auto& [name, bytes] : files) {
    replace_file(folder / name, bytes, folder, Durability::none);
    names.push_back(name);
  }
  if (options.json) {
    print_json({{"folder", options.output}, {"files", std::move(names)}});
  } else {
    print_line(formatted(
        "wrote manifest.json and {}{} to {}", counted(files.size() - 1 - archives, "cubin"),
        archives > 0 ? " and " + counted(archives, "extension") : "", options.output));
  }
  return exit_success;
}

}  // namespace fusejit::cli
