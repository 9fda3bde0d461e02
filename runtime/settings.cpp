#include "runtime/settings.hpp"

#include <array>
#include <cstdlib>

#include "cache/redis_url.hpp"
#include "support/error.hpp"
#include "support/file.hpp"
#include "support/overloaded.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

using Paths = std::vector<fs::path>;
using std::chrono::milliseconds;

constexpr std::array<const char*, 3> mode_names{"on", "warn", "off"};

CompileMode parse_compile_mode(std::string_view text) {
  if (lower(trim(text)) == "warn") return CompileMode::warn;
  try {
    return parse_bool(text) ? CompileMode::on : CompileMode::off;
  } catch (const Error&) {
    reject_unknown("mode", text, {mode_names.begin(), mode_names.end()});
  }
}

void make_absolute(fs::path& path) {
  std::error_code no_working_directory;
  if (fs::path full = fs::absolute(path, no_working_directory); !full.empty())
    path = std::move(full);
}

}  // namespace

std::span<const Setting> all_settings() {
  static constexpr auto table = std::to_array<Setting>({
      {"cache_dir", "FUSEJIT_CACHE_DIR", &Config::cache_dir},
      {"cache_size", "FUSEJIT_CACHE_SIZE", &Config::cache_size},
      {"bundles", "FUSEJIT_BUNDLES", &Config::bundles},
      {"compile", "FUSEJIT_COMPILE", &Config::compile},
      {"record", "FUSEJIT_RECORD", &Config::record},
      {"nvrtc", "FUSEJIT_NVRTC", &Config::nvrtc},
      {"cublaslt", "FUSEJIT_CUBLASLT", &Config::cublaslt},
      {"nccl", "FUSEJIT_NCCL", &Config::nccl},
      {"exact_compiler", "FUSEJIT_EXACT_COMPILER", &Config::exact_compiler},
      {"dependent_launch", "FUSEJIT_PDL", &Config::dependent_launch},
      {"lock_timeout", "FUSEJIT_LOCK_TIMEOUT", &Config::lock_timeout},
      {"remote", "FUSEJIT_REMOTE", &Config::remote},
      {"remote_secret", "FUSEJIT_REMOTE_SECRET", &Config::remote_secret},
      {"remote_read_only", "FUSEJIT_REMOTE_READ_ONLY", &Config::remote_read_only},
      {"remote_expiry", "FUSEJIT_REMOTE_EXPIRY", &Config::remote_expiry},
      {"remote_timeout", "FUSEJIT_REMOTE_TIMEOUT", &Config::remote_timeout},
  });
  return table;
}

void Setting::parse(Config& config, const std::string& text) const {
  const Overloaded set{
      [&](bool& flag) { flag = parse_bool(text); },
      [&](std::uint64_t& size) { size = parse_size(text); },
      [&](milliseconds& time) { time = parse_duration(text); },
      [&](CompileMode& mode) { mode = parse_compile_mode(text); },
      [&](fs::path& path) { path = text; },
      [&](Paths& paths) {
        const std::vector<std::string> parts = split(text, ":");
        paths.assign(parts.begin(), parts.end());
      },
      [&](std::string& credential) {
        if (&credential == &config.remote) RedisUrl::parse(text);
        credential = text;
      },
  };
  std::visit([&](auto member) { set(config.*member); }, field);
}

std::string Setting::show(const Config& config) const {
  const Overloaded text_of{
      [](bool flag) { return flag ? "on" : "off"; },
      [](std::uint64_t size) { return format_size(size); },
      [](milliseconds time) { return format_duration(time); },
      [](CompileMode mode) { return mode_names.at(static_cast<std::size_t>(mode)); },
      [](const fs::path& path) { return path.string(); },
      [](const Paths& paths) { return join({paths.begin(), paths.end()}, ":"); },
      [&](const std::string& credential) -> std::string {
        if (credential.empty()) return "";
        return &credential == &config.remote ? RedisUrl::parse(credential).name() : "(hidden)";
      },
  };
  return std::visit([&](auto member) -> std::string { return text_of(config.*member); }, field);
}

Config Config::from_environment() {
  Config config;
  for (const Setting& setting : all_settings()) {
    if (const auto text = environment(setting.variable))
      within(setting.variable, [&] { setting.parse(config, *text); });
  }
  // An empty secret is more likely one that failed to load than a wish to go without signatures.
  const char* secret = std::getenv("FUSEJIT_REMOTE_SECRET");
  if (secret != nullptr && trim(secret).empty() && !config.remote.empty())
    reject("FUSEJIT_REMOTE_SECRET is set but empty; give it the secret, or unset it");
  return config;
}

Config settled(Config config) {
  if (config.cache_dir.empty()) {
    const fs::path xdg = environment("XDG_CACHE_HOME").value_or("");
    const fs::path home = environment("HOME").value_or("");
    if (xdg.is_absolute()) {
      config.cache_dir = xdg / "fusejit";
    } else if (home.is_absolute()) {
      config.cache_dir = home / ".cache/fusejit";
    }
  }
  for (const Setting& setting : all_settings()) {
    if (const auto* path = std::get_if<fs::path Config::*>(&setting.field))
      make_absolute(config.**path);
  }
  for (fs::path& path : config.bundles) make_absolute(path);
  return config;
}

}  // namespace fusejit
