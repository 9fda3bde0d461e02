#include "runtime/settings.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>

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

/// Without what an env file leaves around a value: spaces, a CR, and the quotes that a shell drops.
std::string unwrapped(std::string_view text) {
  text = trim(text);
  const bool is_quoted = text.size() >= 2 && (text[0] == '"' || text[0] == '\'') &&
                         text.find(text[0], 1) == text.size() - 1;
  return std::string(is_quoted ? text.substr(1, text.size() - 2) : text);
}

/// Empty if it is not set.
std::string read_variable(const char* name) { return unwrapped(environment(name).value_or("")); }

bool is_in_capitals(char c) { return (c >= 'A' && c <= 'Z') || c == '_'; }

/// Whether it holds $NAME, ${...}, $(...) or `...`.
bool awaits_a_shell(std::string_view text) {
  return std::ranges::count(text, '`') > 1 ||
         std::ranges::adjacent_find(text, [](char first, char second) {
           return first == '$' && (is_in_capitals(second) || second == '{' || second == '(');
         }) != text.end();
}

/// Whether it is nothing but one of those. A random text may well hold one by chance.
bool is_a_substitution(std::string_view text) {
  if (text.size() < 2) return false;
  if (!text.starts_with('$')) return text.starts_with('`') && text.ends_with('`');
  text.remove_prefix(1);
  return (text.starts_with('{') && text.ends_with('}')) ||
         (text.starts_with('(') && text.ends_with(')')) ||
         std::ranges::all_of(text, is_in_capitals);
}

/// `path` as it is meant, where no shell has read it.
fs::path expanded(const fs::path& path) {
  if (fs::path full = with_home(path);
      !full.native().starts_with('~') && !full.native().starts_with('$'))
    return full;
  reject("'{}' starts with a {} that no shell has expanded; write the path out, or from ~/ or ./",
         path.string(), path.native()[0]);
}

fs::path parse_path(const std::string& text) {
  if (awaits_a_shell(text))
    reject("'{}' holds a $ or ` that no shell has expanded; write the path out, or from ~/", text);
  if (contains(text, " # ")) reject("'{}' ends in a comment; give that a line of its own", text);
  if (text.starts_with('"') || text.starts_with('\'') || text.ends_with('"'))
    reject("{} has a quote that no shell has removed", text);
  return expanded(text);
}

void settle_path(fs::path& path) {
  path = expanded(path);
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
      {"remote_ca_file", "FUSEJIT_REMOTE_CA_FILE", &Config::remote_ca_file},
      {"remote_run_unsigned_code", "FUSEJIT_REMOTE_RUN_UNSIGNED_CODE",
       &Config::remote_run_unsigned_code},
  });
  return table;
}

void Setting::parse(Config& config, const std::string& text) const {
  const Overloaded set{
      [&](bool& flag) { flag = parse_bool(text); },
      [&](std::uint64_t& size) { check_cache_size(size = parse_size(text)); },
      [&](milliseconds& time) { time = parse_duration(text); },
      [&](CompileMode& mode) { mode = parse_compile_mode(text); },
      [&](fs::path& path) { path = parse_path(text); },
      [&](Paths& paths) {
        paths.clear();
        for (const std::string& part : split(text, ":")) {
          if (const std::string path = unwrapped(part); !path.empty())
            paths.push_back(parse_path(path));
        }
      },
      [&](std::string& credential) {
        if (&credential == &config.remote) RedisUrl::parse(text);
        if (is_a_substitution(text))
          reject("it is a substitution that no shell has expanded; give it the secret itself");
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
    if (const std::string text = read_variable(setting.variable); !text.empty())
      within(setting.variable, [&] { setting.parse(config, text); });
  }
  // An empty secret is more likely one that failed to load than a wish to go without signatures.
  if (!config.remote.empty() && config.remote_secret.empty() &&
      std::getenv("FUSEJIT_REMOTE_SECRET") != nullptr)
    reject("FUSEJIT_REMOTE_SECRET is set but empty; give it the secret");
  return config;
}

void check_cache_size(std::uint64_t bytes) {
  constexpr std::uint64_t least = 64 << 10;
  if (bytes == 0 || bytes >= least) return;
  reject(
      "{} bytes would hold hardly a kernel; write a size with its unit, like 512M or 10G, of at "
      "least {}",
      bytes, format_size(least));
}

fs::path with_home(const fs::path& path) {
  if (path.native() != "~" && !path.native().starts_with("~/")) return path;
  const fs::path home = read_variable("HOME");
  if (!home.is_absolute()) reject("'{}' starts with ~, but HOME names no folder", path.string());
  return home.native() + path.native().substr(1);
}

Config settled(Config config) {
  within("cache_size", [&] { check_cache_size(config.cache_size); });
  if (config.cache_dir.empty()) {
    const fs::path xdg = read_variable("XDG_CACHE_HOME");
    const fs::path home = read_variable("HOME");
    if (xdg.is_absolute()) {
      config.cache_dir = xdg / "fusejit";
    } else if (home.is_absolute()) {
      config.cache_dir = home / ".cache/fusejit";
    }
  }
  for (const Setting& setting : all_settings()) {
    if (const auto* path = std::get_if<fs::path Config::*>(&setting.field))
      within(setting.name, [&] { settle_path(config.**path); });
  }
  for (fs::path& path : config.bundles) within("bundles", [&] { settle_path(path); });
  std::set<fs::path> seen;
  std::erase_if(config.bundles, [&](const fs::path& path) { return !seen.insert(path).second; });
  return config;
}

}  // namespace fusejit
