// The command line's grammar. This is the only file that knows CLI11.
#include <cstdio>
#include <functional>

#include <CLI/CLI.hpp>

#include "cli/commands.hpp"
#include "fusejit/version.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", formatted("fusejit {}.{}.{}", FUSEJIT_VERSION_MAJOR,
                                                 FUSEJIT_VERSION_MINOR, FUSEJIT_VERSION_PATCH));
    add_warm();
    add_cache();
    command(app_, "doctor", "Check the driver, GPUs, NVRTC, cache and settings", json_,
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
    app.add_option("--sort", list_.sort, "By name (the default), arch, size, registers or used");
    app.add_flag("-r,--reverse", list_.reverse, "Reverse the order");
  }

  void add_warm() {
    CLI::App& app = command(app_, "warm", "Compile kernels into the cache; needs no GPU",
                            build_.json, [this] { return warm(build_); });
    add_build_options(app);
  }

  void add_cache() {
    CLI::App& cache = *app_.add_subcommand("cache", "Inspect and maintain the disk cache");
    add_list_options(command(cache, "ls", "List the cached kernels", list_.json,
                             [this] { return cache_ls(list_); }));
  }

  CLI::App app_{"Compiles, caches and packages CUDA kernels.", "fusejit"};
  std::function<int()> action_;
  BuildOptions build_;
  ListOptions list_;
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
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fusejit: %s\n", error.what());
    const auto* ours = dynamic_cast<const Error*>(&error);
    const bool bad_input = ours != nullptr && ours->kind() == ErrorKind::invalid_argument;
    return bad_input ? cli::exit_bad_input : cli::exit_failure;
  }
}
