// The process's Engines: one for each set of settings that has been in force.
#include "runtime/settings.hpp"

#include <algorithm>
#include <cmath>
#include <deque>

#include "engine/recorder.hpp"
#include "native/module.hpp"
#include "runtime/engine_state.hpp"
#include "support/error.hpp"
#include "support/overloaded.hpp"
#include "support/text.hpp"

namespace fusejit::python {
namespace {

using Paths = std::vector<fs::path>;
using Seconds = std::chrono::duration<double>;

/// Keeps bundle files open. No Engine does, since none is ever destroyed.
struct OpenBundles {
  std::shared_ptr<void> files;
};

// The GIL guards all of these.
auto& engines = *new std::deque<Engine>;
auto& bundles_in_force = *new OpenBundles;
const Engine* in_force = nullptr;

/// These need no Engine yet, so that configure() can still supply the secret for FUSEJIT_REMOTE.
Config& settings_in_force() {
  static auto& config = *new Config(settled(Config::from_environment()));
  return config;
}

/// A process loads one library of a name, and Python's ssl may need a later OpenSSL than the one
/// that a search would find for us. So Python goes first.
void share_pythons_openssl(const Config& config) {
  if (config.remote.empty() || !RedisUrl::parse(config.remote).uses_tls) return;
  if (!nb::steal(PyImport_ImportModule("_ssl")).is_valid()) PyErr_Clear();
}

void put_in_force(const Engine& engine) {
  bundles_in_force = {state_of(engine).fetcher.stores().bundles().hand_over()};
  settings_in_force() = engine.config();
  in_force = &engine;
}

/// A setting that configure() takes back, but that shows no password or secret when it is printed.
struct Hidden {
  std::string text, shown;
};

nb::object to_python(const Setting& setting, const Config& config) {
  const Overloaded convert{
      [](const auto& value) { return nb::cast(value); },
      [](std::chrono::milliseconds time) { return nb::cast(Seconds(time).count()); },
      [&](CompileMode) { return nb::cast(setting.show(config)); },
      [](const fs::path& path) { return path.empty() ? nb::none() : nb::cast(path); },
      [&](const std::string& text) {
        return text.empty() ? nb::none() : nb::cast(Hidden{text, setting.show(config)});
      },
  };
  return std::visit([&](auto member) { return convert(config.*member); }, setting.field);
}

nb::dict to_python(const Config& config) {
  nb::dict settings;
  for (const Setting& setting : all_settings()) settings[setting.name] = to_python(setting, config);
  return settings;
}

template <class T>
T read(nb::handle value, const char* wanted) {
  T result{};
  if (!nb::try_cast(value, result)) reject("{} is not {}", nb::repr(value).c_str(), wanted);
  return result;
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

void change(Config& config, const Setting& setting, nb::handle value) {
  const Overloaded set{
      [&](auto&) { setting.parse(config, nb::str(value).c_str()); },
      [&](std::chrono::milliseconds& time) { time = read_time(value); },
      [&](fs::path& path) { path = value.is_none() ? "" : read<fs::path>(value, "a path"); },
      [&](Paths& paths) { paths = read<Paths>(value, "a list of paths"); },
      [&](std::string& text) { text = read_hidden(value); },
  };
  std::visit([&](auto member) { set(config.*member); }, setting.field);
}

const Setting& find_setting(const std::string& name) {
  std::vector<std::string> names;
  for (const Setting& setting : all_settings()) {
    if (setting.name == name) return setting;
    names.emplace_back(setting.name);
  }
  reject_unknown("setting", name, names);
}

/// `config` as it would be after `changes`.
Config changed(Config config, const nb::dict& changes) {
  for (const auto& [name, value] : changes) {
    const Setting& setting = find_setting(nb::cast<std::string>(name));
    within(setting.name, [&, given = value] { change(config, setting, given); });
  }
  return settled(std::move(config));
}

/// A fresh Engine opens its bundles again and has loaded nothing, so it records all that is used.
/// Going back takes the latest one that has the settings, with what it has loaded. Where
/// none has, it leaves the Engine to the next call. Returns the bundles that were in force.
OpenBundles configure(const nb::dict& changes, bool going_back) {
  const Config config = changed(settings_in_force(), changes);
  const nb::dict wanted = within("remote", [&] { return to_python(config); });
  share_pythons_openssl(config);
  pause_recording();
  OpenBundles earlier = bundles_in_force;
  if (!going_back) {
    put_in_force(engines.emplace_back(config));
    return earlier;
  }
  const auto latest = std::find_if(engines.rbegin(), engines.rend(), [&](const Engine& engine) {
    return to_python(engine.config()).equal(wanted);
  });
  if (latest != engines.rend()) {
    put_in_force(*latest);
  } else {
    bundles_in_force = {};
    settings_in_force() = config;
    in_force = nullptr;
  }
  return earlier;
}

[[gnu::cold, gnu::noinline]] void start_engine() {
  share_pythons_openssl(settings_in_force());  // Other threads may run during an import.
  if (in_force == nullptr) put_in_force(engines.emplace_back(settings_in_force()));
}

template <class Count>
Count total(Count Counters::* field) {
  Count sum{};
  for (const Engine& engine : engines) sum += engine.counters().*field;
  return sum;
}

nb::dict counters() {
  nb::dict fields;
  fields["memory_hits"] = total(&Counters::memory_hits);
  fields["bundle_hits"] = total(&Counters::bundle_hits);
  fields["disk_hits"] = total(&Counters::disk_hits);
  fields["remote_hits"] = total(&Counters::remote_hits);
  fields["compiles"] = total(&Counters::compiles);
  fields["failed_compiles"] = total(&Counters::failed_compiles);
  fields["compile_seconds"] = Seconds(total(&Counters::compile_time)).count();
  fields["load_seconds"] = Seconds(total(&Counters::load_time)).count();
  return fields;
}

}  // namespace

const Engine& current_engine() {
  if (in_force == nullptr) [[unlikely]]
    start_engine();
  return *in_force;
}

void bind_settings(nb::module_& module) {
  nb::class_<Hidden>(module, "Hidden")
      .def("__repr__", [](const Hidden& self) { return self.shown; })
      .def(
          "__eq__", [](const Hidden& self, const Hidden& other) { return self.text == other.text; },
          nb::is_operator());
  const nb::class_<OpenBundles> open_bundles(module, "OpenBundles");
  module.def("settings", [] { return to_python(settings_in_force()); });
  module.def("configure", configure);
  module.def("counters", counters);
  module.def("check_bundle", [](const fs::path& path) { const Bundle opened(with_home(path)); });
}

}  // namespace fusejit::python
