// The process's Engines: one for each set of settings that has been in force.
#include "runtime/settings.hpp"

#include <algorithm>
#include <cmath>
#include <deque>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cache/bundle.hpp"
#include "cache/redis_url.hpp"
#include "native/module.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::python {
namespace {

using Seconds = std::chrono::duration<double>;

std::deque<Engine>& engines() {
  static auto& all = *new std::deque<Engine>;
  return all;
}

const Engine* in_force = nullptr;  // Guarded by the GIL, as engines() is.

/// A setting that configure() takes back, but that shows no password or secret when it is printed.
struct Hidden {
  std::string text, shown;
};

nb::object to_python(const fs::path& path) { return path.empty() ? nb::none() : nb::cast(path); }

nb::dict to_python(const Config& config) {
  nb::dict settings;
  settings["cache_dir"] = to_python(config.cache_dir);
  settings["cache_size"] = config.cache_size;
  settings["bundles"] = config.bundles;
  settings["compile"] = name_of(config.compile);
  settings["record"] = to_python(config.record);
  settings["nvrtc"] = to_python(config.nvrtc);
  settings["cublaslt"] = to_python(config.cublaslt);
  settings["nccl"] = to_python(config.nccl);
  settings["exact_compiler"] = config.exact_compiler;
  settings["dependent_launch"] = config.dependent_launch;
  settings["lock_timeout"] = Seconds(config.lock_timeout).count();
  settings["remote"] = config.remote.empty()
                           ? nb::none()
                           : nb::cast(Hidden{config.remote, RedisUrl::parse(config.remote).name()});
  settings["remote_secret"] = config.remote_secret.empty()
                                  ? nb::none()
                                  : nb::cast(Hidden{config.remote_secret, "(hidden)"});
  settings["remote_read_only"] = config.remote_read_only;
  settings["remote_expiry"] = Seconds(config.remote_expiry).count();
  settings["remote_timeout"] = Seconds(config.remote_timeout).count();
  return settings;
}

template <class T>
T read(nb::handle value, const char* wanted) {
  T result{};
  if (!nb::try_cast(value, result)) reject("{} is not {}", nb::repr(value).c_str(), wanted);
  return result;
}

fs::path read_path(nb::handle value) {
  return value.is_none() ? fs::path() : read<fs::path>(value, "a path");
}

std::string read_hidden(nb::handle value) {
  if (value.is_none()) return "";
  if (nb::isinstance<Hidden>(value)) return nb::cast<Hidden>(value).text;
  std::string text;
  if (!nb::try_cast(value, text) || text.empty())
    reject("it must be None, or a str with text in it");
  return text;
}

std::chrono::milliseconds read_time(nb::handle value) {
  if (nb::isinstance<nb::str>(value)) return parse_duration(nb::cast<std::string_view>(value));
  const auto seconds = read<double>(value, "a number of seconds");
  if (std::isnan(seconds) || seconds < 0 || seconds > 1e9)
    reject("{} is not from 0 to 1e9 seconds", seconds);
  return std::chrono::round<std::chrono::milliseconds>(Seconds(seconds));
}

void change(Config& config, const std::string& name, nb::handle value) {
  const auto as_text = [&] { return std::string(nb::str(value).c_str()); };
  if (name == "cache_dir") config.cache_dir = read_path(value);
  if (name == "cache_size") config.cache_size = parse_size(as_text());
  if (name == "bundles") config.bundles = read<std::vector<fs::path>>(value, "a list of paths");
  if (name == "compile") config.compile = parse_compile_mode(as_text());
  if (name == "record") config.record = read_path(value);
  if (name == "nvrtc") config.nvrtc = read_path(value);
  if (name == "cublaslt") config.cublaslt = read_path(value);
  if (name == "nccl") config.nccl = read_path(value);
  if (name == "exact_compiler") config.exact_compiler = parse_bool(as_text());
  if (name == "dependent_launch") config.dependent_launch = parse_bool(as_text());
  if (name == "lock_timeout") config.lock_timeout = read_time(value);
  if (name == "remote") config.remote = read_hidden(value);
  if (name == "remote_secret") config.remote_secret = read_hidden(value);
  if (name == "remote_read_only") config.remote_read_only = parse_bool(as_text());
  if (name == "remote_expiry") config.remote_expiry = read_time(value);
  if (name == "remote_timeout") config.remote_timeout = read_time(value);
}

/// `config` as it would be after `changes`.
Config changed(Config config, const nb::dict& changes) {
  std::vector<std::string> names;
  for (const auto& [name, value] : to_python(config)) names.push_back(nb::cast<std::string>(name));
  for (const auto& [key, value] : changes) {
    const auto name = nb::cast<std::string>(key);
    if (std::ranges::count(names, name) == 0) reject_unknown("setting", name, names);
    within(name, [&, given = value] { change(config, name, given); });
  }
  return settled(std::move(config));
}

/// A fresh Engine opens its bundles again and has loaded nothing, so it records all that is used.
/// Going back takes the latest one that has the settings, with what it has loaded.
void configure(const nb::dict& changes, bool going_back) {
  const Config config = changed(current_engine().config(), changes);
  const nb::dict wanted = within("remote", [&] { return to_python(config); });
  for (auto engine = engines().rbegin(); going_back && engine != engines().rend(); ++engine) {
    if (!to_python(engine->config()).equal(wanted)) continue;
    in_force = &*engine;
    return;
  }
  in_force = &engines().emplace_back(config);
}

nb::dict counters() {
  Counters sum;
  for (const Engine& engine : engines()) {
    const Counters own = engine.counters();
    sum.memory_hits += own.memory_hits;
    sum.bundle_hits += own.bundle_hits;
    sum.disk_hits += own.disk_hits;
    sum.remote_hits += own.remote_hits;
    sum.compiles += own.compiles;
    sum.failed_compiles += own.failed_compiles;
    sum.compile_time += own.compile_time;
    sum.load_time += own.load_time;
  }
  nb::dict fields;
  fields["memory_hits"] = sum.memory_hits;
  fields["bundle_hits"] = sum.bundle_hits;
  fields["disk_hits"] = sum.disk_hits;
  fields["remote_hits"] = sum.remote_hits;
  fields["compiles"] = sum.compiles;
  fields["failed_compiles"] = sum.failed_compiles;
  fields["compile_time"] = Seconds(sum.compile_time).count();
  fields["load_time"] = Seconds(sum.load_time).count();
  return fields;
}

}  // namespace

const Engine& current_engine() {
  if (in_force == nullptr) [[unlikely]]
    in_force = &engines().emplace_back();
  return *in_force;
}

void bind_settings(nb::module_& module) {
  nb::class_<Hidden>(module, "Hidden")
      .def("__repr__", [](const Hidden& self) { return self.shown; })
      .def(
          "__eq__", [](const Hidden& self, const Hidden& other) { return self.text == other.text; },
          nb::is_operator());
  module.def("settings", [] { return to_python(current_engine().config()); });
  module.def("configure", configure);
  module.def("counters", counters);
  module.def("check_bundle", [](const fs::path& path) { const Bundle opened(path); });
}

}  // namespace fusejit::python
