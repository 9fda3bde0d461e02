#include "deploy/pack.hpp"

#include <set>

#include "cli/build.hpp"
#include "cli/bundle_contents.hpp"
#include "deploy/bundle_output.hpp"
#include "deploy/extensions.hpp"
#include "deploy/model.hpp"
#include "runtime/engine_state.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

Config packing_config(const Inputs& inputs) {
  Config config = Config::from_environment();
  config.bundles.insert(config.bundles.end(), inputs.bundles.begin(), inputs.bundles.end());
  config = for_packing(std::move(config));
  if (!config.exact_compiler && !ManifestAccess::items(inputs.manifest).empty())
    print_note("there is no NVRTC, so only kernels that are already built can be packed");
  return config;
}

/// The input bundles' builds by an older major version of NVRTC, which older drivers need.
std::vector<std::string> builds_to_keep(const Inputs& inputs,
                                        const std::vector<std::string>& packed) {
  const BundleSet bundles(inputs.bundles);
  std::vector<std::string> kept;
  std::size_t newer_only = 0;
  for (const std::string& bytes : packed) {
    const Entry fresh = Entry::decode(bytes);
    const std::size_t before = kept.size();
    for (const Entry& old : bundles.find(fresh.key)) {
      if (old.binary.compiler.major < fresh.binary.compiler.major) kept.push_back(old.encode());
    }
    newer_only += kept.size() == before ? 1 : 0;
  }
  if (!kept.empty() && newer_only > 0) {
    print_note(
        formatted("warning: {} will need a newer driver than the rest; to avoid that, pack with "
                  "the NVRTC that built the bundle",
                  counted(newer_only, "kernel")));
  }
  return kept;
}

/// A depfile may replace only an earlier one.
void check_depfile(const BuildOptions& options) {
  std::error_code error;
  const auto real = [&](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path), error);
  };
  const fs::path depfile = real(options.depfile);
  if (depfile == real(options.output) ||
      (fs::exists(depfile, error) && depfile.extension() != ".d")) {
    reject("--depfile {} would overwrite another file; give it a name that ends in .d",
           options.depfile);
  }
}

/// A rule in Make's syntax: the bundle depends on the manifests and the sources that they name.
void write_depfile(const BuildOptions& options, const Manifest& manifest) {
  const auto escaped = [](const fs::path& path) {
    return replace_all(
        replace_all(replace_all(fs::absolute(path).string(), " ", "\\ "), "#", "\\#"), "$", "$$");
  };
  std::set<std::string> files;
  for (const std::string& file : options.files)
    files.insert(escaped(is_folder(file) ? model_config_at(file) : fs::path(file)));
  for (const auto& [identity, item] : ManifestAccess::items(manifest)) {
    if (item->op != nullptr) continue;
    for (const SourceFile& file : *item->program.files) {
      if (!file.path.empty()) files.insert(escaped(file.path));
    }
  }
  const std::string rule =
      formatted("{}: {}\n", escaped(options.output), join({files.begin(), files.end()}, " "));
  save_file(options.depfile, rule, Durability::none);
}

}  // namespace

int pack(const BuildOptions& options) {
  const BundleOutput output(options.output);
  const Inputs inputs = read_inputs(options);
  if (!options.depfile.empty()) check_depfile(options);

  // Adding to a bundle never drops the architectures that it has.
  Manifest manifest = ManifestAccess::without_archs(inputs.manifest);
  for (const Arch arch : inputs.bundle_archs) ManifestAccess::add(manifest, arch);
  for (const Arch arch : choose_archs(options.archs, inputs.manifest))
    ManifestAccess::add(manifest, arch);
  manifest.to_json();  // Fails now, rather than after the compiles, if it cannot be written down.
  const std::vector<Job> jobs = jobs_for(manifest, ManifestAccess::archs(manifest));

  const Engine engine(packing_config(inputs));
  Fetcher& fetcher = state_of(engine).fetcher;
  WarmReport report;  // Extensions come first, since the compiles could evict them.
  std::vector<std::string> extensions = pack_extensions(fetcher.stores(), manifest, report);
  print_failures(report);
  std::vector<Outcome> outcomes = run_jobs(fetcher, jobs, options.jobs, pack_one);
  summarise(jobs, outcomes, report);
  Json json = to_json(report);
  std::string result = options.output + " was not written";
  if (report.failures.empty()) {
    std::vector<std::string> entries = entries_of(outcomes);
    std::ranges::move(builds_to_keep(inputs, entries), std::back_inserter(entries));
    std::ranges::move(extensions, std::back_inserter(entries));
    const std::size_t bytes = output.write(std::move(entries), manifest, this_writer());
    if (!options.depfile.empty()) write_depfile(options, manifest);
    const BundleContents contents{Bundle(options.output)};
    json.update({{"bundle", options.output},
                 {"kernel_count", contents.kernel_count},
                 {"extensions", contents.extensions},
                 {"bytes", bytes}});
    result = formatted("wrote {}: {}, {}", options.output, contents.describe(), format_size(bytes));
  }
  options.json ? print_json(json) : print_line(to_text(report) + "; " + result);
  return report.failures.empty() ? exit_success : exit_failure;
}

}  // namespace fusejit::cli
