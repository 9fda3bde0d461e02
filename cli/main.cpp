// The command line's grammar. This is the only file that knows CLI11.
#include <cstdio>
#include <functional>

#include <CLI/CLI.hpp>

#include "cli/commands.hpp"
#include "fusejit/version.hpp"
#include "runtime/settings.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

/// A shell leaves the ~ in --output=~/x alone.
std::string from_home(const std::string& path) { return with_home(path); }

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", formatted("fusejit {}.{}.{}", FUSEJIT_VERSION_MAJOR,
                                                 FUSEJIT_VERSION_MINOR, FUSEJIT_VERSION_PATCH));
    add_warm();
    add_pack();
    add_cache();
    add_bundle();
    command(app_, "ops", "List the built-in ops with their parameters", json_, [this] {
      return ops(names_[0], json_);
    }).add_option("op", names_[0], "Only this op");
    command(app_, "doctor", "Check the driver, GPUs, NVRTC, caches and settings", json_,
            [this] { return doctor(json_); });
  }

  int run(int argc, char** argv) {
    const CLI::App& group = check_command_names({argv + 1, argv + argc});
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? exit_success : exit_bad_input;
    }
    if (action_) return action_();
    std::fputs(group.help().c_str(), stderr);
    return exit_bad_input;
  }

 private:
  CLI::App& command(CLI::App& parent, const char* name, const char* help, bool& json,
                    const std::function<int()>& action) {
    CLI::App& added = *parent.add_subcommand(name, help);
    added.add_flag("--json", json, "Print JSON");
    added.callback([this, action] { action_ = action; });
    return added;
  }

  /// Rejects a misspelt subcommand with the likely intended one. Returns the last that is named.
  const CLI::App& check_command_names(const std::vector<std::string>& words) const {
    const CLI::App* app = &app_;
    for (const std::string& word : words) {
      std::vector<std::string> names;
      for (const CLI::App* sub : app->get_subcommands({})) names.push_back(sub->get_name());
      if (names.empty() || word.starts_with('-')) break;
      if (std::ranges::count(names, word) == 0) reject_unknown("command", word, names);
      app = app->get_subcommand(word);
    }
    return *app;
  }

  /// An option that may be repeated, with one value each time.
  static void add_repeated(CLI::App& app, const char* name, std::vector<std::string>& values,
                           const char* type, const char* help) {
    app.add_option(name, values, help)->type_name(type)->allow_extra_args(false);
  }

  void add_build_options(CLI::App& app) {
    app.add_option("files", build_.files,
                   "Manifests, bundles, or models' config.json files or folders")
        ->transform(from_home)
        ->type_name("FILE");
    app.add_option("--dtype", build_.dtype, "The models' type (default: their configs')")
        ->type_name("TYPE");
    app.add_option("--tp,--tensor-parallel", build_.tensor_parallel,
                   "The ranks that share each of the models' MLPs")
        ->check(CLI::Range(1, 1024));
    app.add_flag("--training", build_.training, "Add the models' backward passes");
    app.add_flag("--trust-remote-code")
        ->description("Run a checkpoint's own code to list its kernels (Python package only)");
    add_repeated(app, "--op", build_.ops, "OP", "Such as 'rms_norm hidden=4096,8192 dtype=bf16'");
    add_repeated(app, "--arch", build_.archs, "ARCHS",
                 "Such as sm_90,sm_100 (default: the manifests', or else this machine's)");
    app.add_option("-j,--jobs", build_.jobs, "Worker processes (default: one per core)")
        ->check(CLI::Range(1, 1024));
  }

  void add_list_options(CLI::App& app) {
    app.add_option("--op", list_.op, "Only this op, or this entry point of a user's kernel");
    add_repeated(app, "--arch", list_.archs, "ARCHS", "Only these architectures");
    add_repeated(app, "--param", list_.params, "NAME=VALUE", "Only kernels with this parameter");
    app.add_option("--sort", list_.sort, "By op (the default), arch, size, registers or used");
    app.add_flag("-r,--reverse", list_.reverse, "Reverse the order");
  }

  void add_warm() {
    CLI::App& app = command(app_, "warm", "Compile kernels into the cache; needs no GPU",
                            build_.json, [this] { return warm(build_); });
    add_build_options(app);
    app.add_flag("--check", build_.check,
                 "Compile nothing: list what is missing, and fail if any is");
  }

  void add_pack() {
    CLI::App& app = command(app_, "pack", "Compile kernels into a bundle; needs no GPU",
                            build_.json, [this] { return pack(build_); });
    add_build_options(app);
    app.add_option("-o,--output", build_.output, "The bundle to write")
        ->transform(from_home)
        ->type_name("FILE")
        ->required();
    app.add_option("--depfile", build_.depfile, "Write a Make rule with the files that were read")
        ->transform(from_home)
        ->type_name("FILE");
  }

  void add_cache() {
    CLI::App& cache = *app_.add_subcommand("cache", "Inspect and maintain the disk cache");
    add_list_options(command(cache, "ls", "List the cached kernels", list_.json,
                             [this] { return cache_ls(list_); }));

    CLI::App& show = command(cache, "show", "Show all about one kernel", show_.json,
                             [this] { return cache_show(show_); });
    show.add_option("id", show_.id, "Its id, or a unique prefix")->required();
    show.add_flag("--source", show_.source, "Print the exact source that was compiled");
    show.add_option("--cubin", show_.cubin, "Write its cubin, for cuobjdump")
        ->transform(from_home)
        ->type_name("FILE");
    show.add_option("--compiler", show_.compiler,
                    "Of several builds, the one by this NVRTC version or build id");

    CLI::App& diff = command(cache, "diff", "Show which key fields of two kernels differ", json_,
                             [this] { return cache_diff(names_[0], names_[1], json_); });
    diff.add_option("a", names_[0], "An id, or a unique prefix")->required();
    diff.add_option("b", names_[1], "Another")->required();

    command(cache, "stats", "Sum up the cache, and the remote one", json_,
            [this] { return cache_stats(json_); });
    command(cache, "verify", "Check every entry", json_, [this] {
      return cache_verify(repair_, json_);
    }).add_flag("--repair", repair_, "Delete damaged entries and leftover files");

    CLI::App& prune = command(cache, "prune", "Delete the kernels that meet all the conditions",
                              prune_.json, [this] { return cache_prune(prune_); });
    prune.add_option_function<std::string>(
        "--max-size", [this](const std::string& size) { prune_.max_size = size; },
        "Least recently used first, until the cache fits, such as 500M");
    prune.add_option_function<std::string>(
        "--older-than", [this](const std::string& age) { prune_.older_than = age; },
        "Unused for this long, such as 12h or 30d");
    add_repeated(prune, "--arch", prune_.archs, "ARCHS", "Built for these architectures");
    CLI::App& clear = command(cache, "clear", "Delete every kernel", prune_.json,
                              [this] { return cache_clear(prune_); });
    for (CLI::App* app : {&prune, &clear})
      app->add_flag("-n,--dry-run", prune_.dry_run, "Only list what would be deleted");
  }

  void add_bundle() {
    CLI::App& bundle = *app_.add_subcommand("bundle", "Inspect and combine bundles");
    const auto add = [&](const char* name, const char* help, bool& json, int most,
                         const std::function<int()>& action) -> CLI::App& {
      CLI::App& app = command(bundle, name, help, json, action);
      app.add_option("bundles", bundle_.files)
          ->transform(from_home)
          ->type_name("FILE")
          ->required()
          ->expected(1, most)
          ->allow_extra_args(most != 1);
      return app;
    };
    add_list_options(add("ls", "List a bundle's kernels", list_.json, 1,
                         [this] { return bundle_ls(bundle_.files.front(), list_); }));
    add("verify", "Check every byte of bundles", bundle_.json, -1,
        [this] { return bundle_verify(bundle_); });
    add("merge", "Join bundles into one", bundle_.json, -1,
        [this] { return bundle_merge(bundle_); })
        .add_option("-o,--output", bundle_.output, "The bundle to write")
        ->transform(from_home)
        ->type_name("FILE")
        ->required();
    add("extract", "Write out a bundle's manifest and cubins", bundle_.json, 1,
        [this] { return bundle_extract(bundle_); })
        .add_option("-o,--output", bundle_.output, "The folder to write to")
        ->transform(from_home)
        ->type_name("FOLDER")
        ->required();
  }

  CLI::App app_{"Compiles, caches and packages CUDA kernels.", "fusejit"};
  std::function<int()> action_;
  BuildOptions build_;
  ListOptions list_;
  ShowOptions show_;
  PruneOptions prune_;
  BundleOptions bundle_;
  std::array<std::string, 2> names_;
  bool repair_ = false;
  bool json_ = false;
};

}  // namespace
}  // namespace fusejit::cli

int main(int argc, char** argv) {
  using namespace fusejit;
  try {
    const int code = cli::CommandLine().run(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      fail(ErrorKind::io, "cannot write to standard output");
    }
    return code;
  } catch (const cli::Interrupted& interrupted) {
    std::fputs("fusejit: interrupted; the kernels that were finished are in the cache\n", stderr);
    return 128 + interrupted.signal;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fusejit: %s\n", error.what());
    const auto* ours = dynamic_cast<const Error*>(&error);
    const bool bad_input = ours != nullptr && ours->kind() == ErrorKind::invalid_argument;
    return bad_input ? cli::exit_bad_input : cli::exit_failure;
  }
}
