// Settings and engines.
#include "capi/handles.hpp"
#include "runtime/settings.hpp"
#include "support/text.hpp"

using namespace fusejit;
using namespace fusejit::capi;

struct fusejit_config {
  Config config;
};

namespace {

const Setting& setting_named(std::string_view name) {
  std::vector<std::string> names;
  for (const Setting& setting : all_settings()) {
    if (setting.name == name) return setting;
    names.emplace_back(setting.name);
  }
  reject_unknown("setting", name, names);
}

}  // namespace

fusejit_status fusejit_config_create(fusejit_config** config) {
  return create(config, [] { return Config(); });
}

fusejit_status fusejit_config_from_environment(fusejit_config** config) {
  return create(config, Config::from_environment);
}

fusejit_status fusejit_config_set(fusejit_config* config, const char* name, const char* value) {
  return guarded([&] {
    Config changed = required(config, "config").config;
    const Setting& setting = setting_named(text_of(name, "name"));
    if (required(value, "value") == '\0')
      std::visit([&](auto field) { changed.*field = Config().*field; }, setting.field);
    else
      within(name, [&] { setting.parse(changed, value); });
    config->config = std::move(changed);
  });
}

void fusejit_config_destroy(fusejit_config* config) { delete config; }

fusejit_status fusejit_engine_create(const fusejit_config* config, fusejit_engine** engine) {
  return create(engine, [&] { return config != nullptr ? Engine(config->config) : Engine(); });
}

void fusejit_engine_destroy(fusejit_engine* engine) { delete engine; }

fusejit_status fusejit_engine_counters(const fusejit_engine* engine, fusejit_counters* counters) {
  return guarded([&] {
    const Counters its = required(engine, "engine").engine.counters();
    required(counters, "counters") = {
        .memory_hits = its.memory_hits,
        .bundle_hits = its.bundle_hits,
        .disk_hits = its.disk_hits,
        .remote_hits = its.remote_hits,
        .compiles = its.compiles,
        .failed_compiles = its.failed_compiles,
        .compile_nanoseconds = static_cast<std::uint64_t>(its.compile_time.count()),
        .load_nanoseconds = static_cast<std::uint64_t>(its.load_time.count())};
  });
}
