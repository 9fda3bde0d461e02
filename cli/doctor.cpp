#include <algorithm>
#include <climits>
#include <set>

#include <sys/stat.h>
#include <unistd.h>

#include "cli/bundle_contents.hpp"
#include "cli/cache_access.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/remote_survey.hpp"
#include "jit/compiler.hpp"
#include "libraries/cublas.hpp"
#include "libraries/nccl.hpp"
#include "runtime/driver.hpp"
#include "runtime/fetcher.hpp"
#include "runtime/settings.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

class Doctor {
 public:
  int run(bool json) {
    check_settings();
    check_driver();
    check_nvrtc();
    check_libraries();
    check_cache();
    check_remote();
    check_bundles();
    const bool healthy = std::ranges::count(findings_, "error", &Finding::status) == 0;
    json ? print_as_json(healthy) : print_as_text();
    return healthy ? exit_success : exit_failure;
  }

 private:
  /// A warning limits what this machine can do; an error stops what it is set up to do.
  struct Finding {
    std::string status;
    std::string topic;
    std::string detail;
    std::string fix;
  };

  void ok(const char* topic, const std::string& detail) {
    findings_.push_back({"ok", topic, detail, ""});
  }
  void warning(const char* topic, const std::string& detail, const std::string& fix) {
    findings_.push_back({"warning", topic, detail, fix});
  }
  void error(const char* topic, const std::string& detail, const std::string& fix) {
    findings_.push_back({"error", topic, detail, fix});
  }

  void check_settings() {
    try {
      config_ = Config::from_environment();
    } catch (const Error& failure) {
      error("settings", failure.what(),
            "correct or unset it; the rest of this report uses the defaults");
    }
    config_ = settled(config_);
    for (const Setting& setting : all_settings())
      settings_[setting.variable] = setting.show(config_);
    settings_["FUSEJIT_LOG"] = environment("FUSEJIT_LOG").value_or("warn");
    settings_["FUSEJIT_EXTENSION_ROUTES"] = environment("FUSEJIT_EXTENSION_ROUTES").value_or("");

    std::vector<std::string> known;
    for (const auto& setting : settings_.items()) known.push_back(setting.key());
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string name(*entry, std::string_view(*entry).find('='));
      if (!name.starts_with("FUSEJIT_") || settings_.contains(name)) continue;
      const auto likely = likely_intended(name, known);
      warning("settings", name + " is set, but fusejit has no such variable",
              likely ? "rename it to " + *likely : "unset it");
    }
  }

  void check_driver() {
    try {
      driver_ = &Driver::get();
    } catch (const Error& failure) {
      warning("driver", failure.what(),
              "to launch kernels, install the NVIDIA driver and check that nvidia-smi lists a GPU; "
              "compiling them needs neither");
      return;
    }
    ok("driver",
       formatted("supports CUDA {}.{}", driver_->version / 1000, driver_->version % 1000 / 10));
    for (const Device& device : driver_->devices) {
      const std::string detail =
          formatted("{}: {}, {}", device.ordinal, device.name, device.arch.name());
      if (device.arch.number >= 80) {
        ok("gpu", detail);
      } else {
        warning("gpu", detail + ", runs only your own kernels",
                "use sm_80 or later for built-in ops");
      }
    }
  }

  void check_nvrtc() {
    try {
      const Toolchain toolchain = find_toolchain_for_driver(config_.nvrtc);
      const Stopwatch watch;
      const Program trial = user_program("__global__ void trial() {}", "trial", {}, {});
      compile(toolchain, trial, {90});
      ok("nvrtc",
         formatted("{} at {} (found by: {}); a trial compile took {:.0f} ms", toolchain.id.name(),
                   toolchain.library.string(), toolchain.found_by, watch.milliseconds()));
      check_headers(toolchain);
      if (driver_ == nullptr) return;
      DriverLimit{driver_->version / 1000}.check(toolchain);
      for (const Device& device : driver_->devices)
        check_supported(toolchain, nearest_supported(toolchain, device.arch));
    } catch (const Error& failure) {
      const std::string fix =
          "install an NVRTC that suits the driver and the GPU, or ship the kernels ready-built";
      if (config_.compile == CompileMode::off) {
        warning("nvrtc", failure.what(), "none is needed while compiling is off; otherwise " + fix);
      } else {
        error("nvrtc", failure.what(), fix);
      }
    }
  }

  void check_headers(const Toolchain& toolchain) {
    if (toolchain.include_dirs.empty()) {
      warning("headers", "no toolkit headers: your own kernels cannot use cuda_bf16.h and the like",
              toolchain.how_to_get_headers());
    } else if (!toolchain.has_all_headers) {
      warning("headers", "only some toolkit headers: your own kernels cannot use mma.h or libcu++",
              toolchain.how_to_get_headers());
    } else {
      ok("headers",
         formatted("CUDA {}.{} in {}", toolchain.id.headers / 1000,
                   toolchain.id.headers % 1000 / 10, toolchain.include_dirs[0].string()));
    }
  }

  void check_libraries() {
    const auto check = [&](const char* topic, const OptionalLibrary& library,
                           const fs::path& setting, const char* loss) {
      try {
        ok(topic, library.open(setting).name());
      } catch (const Error& failure) {
        warning(topic, formatted("without it, {}", loss), failure.what());
      }
    };
    check("cublaslt", Cublas::library(driver_ != nullptr ? driver_->version : INT_MAX),
          config_.cublaslt, "linear is slow above 16 rows");
    check("nccl", Nccl::library(), config_.nccl,
          "linear_allreduce is slow above 16 rows, and cannot cross machines");
  }

  void check_cache() {
    if (config_.cache_size == 0) return ok("cache", "off");
    if (config_.cache_dir.empty()) {
      return warning("cache", "there is no cache folder, so every process compiles for itself",
                     "set FUSEJIT_CACHE_DIR or HOME");
    }
    const std::string folder = config_.cache_dir.string();
    const DiskCache cache(config_.cache_dir, config_.cache_size);
    if (const auto exposure = cache.exposure()) {
      return warning(
          "cache", formatted("{} holds 0 kernels that can be used: {}", folder, exposure->problem),
          exposure->cure);
    }
    std::size_t count = 0;
    const auto damaged = read_all(cache, [&](const StoredFile&, const Entry&) { ++count; });
    ok("cache", formatted("{} holds {}, {} of {}", folder, counted(count, "kernel"),
                          format_size(cache.usage()), format_size(cache.capacity())));
    if (!damaged.empty()) {
      warning("cache", counted(damaged.size(), "damaged file"),
              "run: fusejit cache verify --repair");
    }

    fs::path existing = config_.cache_dir;
    struct stat status{};
    while (stat(existing.c_str(), &status) != 0 && existing.has_relative_path()) {
      existing = existing.parent_path();
    }
    if (!S_ISDIR(status.st_mode) || access(existing.c_str(), W_OK | X_OK) != 0) {
      warning("cache", existing.string() + " is not a writable folder, so new kernels are not kept",
              "set FUSEJIT_CACHE_DIR to one that is");
    }
  }

  void check_remote() {
    if (config_.remote.empty()) return;
    std::optional<RemoteCache> remote;
    try {
      remote.emplace(config_);
    } catch (const Error& failure) {
      return error("settings", failure.what(), "correct the setting, or unset FUSEJIT_REMOTE");
    }
    const std::string name = remote->name();
    if (config_.remote_secret.empty()) {
      warning("remote", "whoever can write to " + name + " can run code on your GPU",
              "set FUSEJIT_REMOTE_SECRET to one long random text on every machine, and unset "
              "FUSEJIT_REMOTE_RUN_UNSIGNED_CODE");
    } else if (trim(config_.remote_secret).size() < 16) {
      warning("remote", "the secret is short enough to guess", "use 32 random characters or more");
    }
    const RemoteSurvey found = survey(*remote);
    if (!found.error.empty()) {
      return error("remote", formatted("{} cannot be used: {}", name, found.error),
                   "check the server, FUSEJIT_REMOTE and FUSEJIT_REMOTE_CA_FILE, or raise "
                   "FUSEJIT_REMOTE_TIMEOUT");
    }
    ok("remote", formatted("{} holds {}", name, found.contents()));
    if (found.refused > 0) {
      warning("remote",
              formatted("{} of {} checked would be ignored, one because {}", found.refused,
                        counted(found.checked, "kernel"), found.last_refusal),
              "give every machine the same FUSEJIT_REMOTE_SECRET, and run fusejit warm");
    }
    if (config_.remote_read_only) return;
    if (const std::string problem = write_problem(*remote); !problem.empty()) {
      error("remote", formatted("{} cannot be written: {}", name, problem),
            "make room there, or grant the right to write, or set FUSEJIT_REMOTE_READ_ONLY=on");
    }
  }

  void check_bundles() {
    for (const fs::path& path : config_.bundles) {
      const std::vector<fs::path> files = bundle_files(path);
      if (files.empty())
        error("bundle", path.string() + " holds no .fjb file", "correct FUSEJIT_BUNDLES");
      for (const fs::path& file : files)
        check_bundle(file, std::ranges::count(config_.bundles, file) > 0);
    }
  }

  void check_bundle(const fs::path& file, bool is_named) {
    try {
      const Bundle bundle(file);
      std::set<std::string> archs;
      std::map<Digest, bool> runs_here;
      const DriverLimit limit{driver_ != nullptr ? driver_->version / 1000 : 0};
      for (std::size_t i = 0; i < bundle.size(); ++i) {
        const Entry entry = bundle.entry(bundle.row(i));
        if (entry.key.is_extension()) continue;
        archs.emplace(entry.key["arch"]);
        runs_here[entry.key.id()] |= limit.admits(entry.binary.compiler);
      }
      if (std::ranges::any_of(runs_here, [](const auto& kernel) { return !kernel.second; })) {
        error("bundle", bundle.name() + " has kernels from an NVRTC newer than the driver",
              formatted("upgrade the driver, or pack it with NVRTC {}", limit.cuda_major));
      }
      const BundleContents contents(bundle);
      ok("bundle", formatted("{} holds {}", bundle.name(),
                             contents.describe(join({archs.begin(), archs.end()}, ", "))));
      if (!is_named && !contents.extensions.empty()) {
        warning("bundle",
                bundle.name() + " was only found in a folder, so its host code is not loaded",
                "if you trust it, put the file's own path in FUSEJIT_BUNDLES");
      }
      const std::string repack =
          formatted("run: fusejit pack {0} -o {0}", shell_word(bundle.name()));
      if (bundle.writer() != this_writer())
        warning("bundle", formatted("{} was packed by {}", bundle.name(), bundle.writer()), repack);
      if (contents.kernel_count == 0 && !contents.extensions.empty()) return;
      for (std::size_t i = 0; driver_ != nullptr && i < driver_->devices.size(); ++i) {
        const Arch arch = driver_->devices[i].arch;
        const auto packed = [&](Arch older) { return archs.contains(older.name()); };
        if (std::ranges::any_of(arch.runnable(), packed) || packed({arch.number, true})) continue;
        warning("bundle", formatted("{} has nothing for GPU {}", bundle.name(), i),
                formatted("{} --arch {}", repack, arch.name()));
      }
    } catch (const Error& failure) {
      error("bundle", failure.what(), "copy it again, or correct FUSEJIT_BUNDLES");
    }
  }

  void print_as_text() const {
    for (const auto& [status, topic, detail, fix] : findings_) {
      const std::string indent = '\n' + std::string(19, ' ');
      print_line(formatted("{:9}{:10}{}{}", status, topic, replace_all(detail, "\n", indent),
                           fix.empty() ? "" : formatted("{}fix: {}", indent, fix)));
    }
    print_line("");
    std::vector<std::vector<std::string>> rows;
    for (const auto& setting : settings_.items()) {
      const auto value = setting.value().get<std::string>();
      rows.push_back({setting.key(), value.empty() ? "(not set)" : value});
    }
    print_table(rows);
  }

  void print_as_json(bool healthy) const {
    Json checks = Json::array();
    for (const auto& [status, topic, detail, fix] : findings_) {
      checks.push_back({{"topic", topic}, {"status", status}, {"detail", detail}, {"fix", fix}});
    }
    print_json({{"ok", healthy}, {"checks", checks}, {"settings", settings_}});
  }

  Config config_;
  Json settings_ = Json::object();
  const Driver* driver_ = nullptr;
  std::vector<Finding> findings_;
};

}  // namespace

int doctor(bool json) { return Doctor().run(json); }

}  // namespace fusejit::cli
