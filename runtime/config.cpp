#include "fusejit/config.hpp"

#include <cstdlib>

#include "cache/redis_url.hpp"
#include "runtime/settings.hpp"
#include "support/error.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

const std::vector<std::string>& mode_names() {
  static const auto& names = *new std::vector<std::string>{"on", "warn", "off"};
  return names;
}

template <class Setting, class Parse>
void read(const char* variable, Setting& setting, Parse parse) {
  if (const auto text = environment(variable)) {
    setting = within(variable, [&] { return parse(*text); });
  }
}

}  // namespace

Config Config::from_environment() {
  Config config;
  const auto as_path = [](const std::string& text) { return std::filesystem::path(text); };
  read("FUSEJIT_CACHE_DIR", config.cache_dir, as_path);
  read("FUSEJIT_CACHE_SIZE", config.cache_size, parse_size);
  for (const std::string& path : split(environment("FUSEJIT_BUNDLES").value_or(""), ":"))
    config.bundles.emplace_back(path);
  read("FUSEJIT_RECORD", config.record, as_path);
  read("FUSEJIT_COMPILE", config.compile, parse_compile_mode);
  read("FUSEJIT_NVRTC", config.nvrtc, as_path);
  read("FUSEJIT_EXACT_COMPILER", config.exact_compiler, parse_bool);
  read("FUSEJIT_PDL", config.dependent_launch, parse_bool);
  read("FUSEJIT_LOCK_TIMEOUT", config.lock_timeout, parse_duration);
  read("FUSEJIT_REMOTE", config.remote, [](const std::string& url) {
    RedisUrl::parse(url);
    return url;
  });
  // An empty secret is more likely one that failed to load than a wish to go without signatures.
  if (const char* secret = std::getenv("FUSEJIT_REMOTE_SECRET")) {
    if (trim(secret).empty() && !config.remote.empty())
      reject("FUSEJIT_REMOTE_SECRET is set but empty; give it the secret, or unset it");
    config.remote_secret = secret;
  }
  read("FUSEJIT_REMOTE_READ_ONLY", config.remote_read_only, parse_bool);
  read("FUSEJIT_REMOTE_EXPIRY", config.remote_expiry, parse_duration);
  read("FUSEJIT_REMOTE_TIMEOUT", config.remote_timeout, parse_duration);
  read("FUSEJIT_CUBLASLT", config.cublaslt, as_path);
  read("FUSEJIT_NCCL", config.nccl, as_path);
  return config;
}

CompileMode parse_compile_mode(std::string_view text) {
  if (lower(trim(text)) == "warn") return CompileMode::warn;
  try {
    return parse_bool(text) ? CompileMode::on : CompileMode::off;
  } catch (const Error&) {
    reject_unknown("mode", text, mode_names());
  }
}

std::string_view name_of(CompileMode mode) {
  return mode_names().at(static_cast<std::size_t>(mode));
}

Config settled(Config config) {
  namespace fs = std::filesystem;
  if (config.cache_dir.empty()) {
    const fs::path xdg = environment("XDG_CACHE_HOME").value_or("");
    const fs::path home = environment("HOME").value_or("");
    if (xdg.is_absolute()) {
      config.cache_dir = xdg / "fusejit";
    } else if (home.is_absolute()) {
      config.cache_dir = home / ".cache/fusejit";
    }
  }
  const auto make_absolute = [](fs::path& path) {
    std::error_code no_working_directory;
    if (fs::path full = fs::absolute(path, no_working_directory); !full.empty())
      path = std::move(full);
  };
  for (fs::path* path :
       {&config.cache_dir, &config.record, &config.nvrtc, &config.cublaslt, &config.nccl})
    make_absolute(*path);
  for (fs::path& path : config.bundles) make_absolute(path);
  return config;
}

}  // namespace fusejit
