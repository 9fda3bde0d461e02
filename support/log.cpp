#define FMT_HEADER_ONLY
#include "support/log.hpp"

#include <array>
#include <memory>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit::log {
namespace {

/// Made when the first message is written, and never destroyed: threads may log during exit.
spdlog::logger& logger() {
  static spdlog::logger* const instance = [] {
    auto* made = new spdlog::logger("fusejit", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("%n: %l: %v");
    made->set_level(spdlog::level::debug);
    return made;
  }();
  return *instance;
}

Level read_threshold() {
  const std::string setting = lower(trim(environment("FUSEJIT_LOG").value_or("warn")));
  if (setting == "debug") return Level::debug;
  if (setting == "info") return Level::info;
  if (setting == "off") return Level::off;
  if (setting != "warn" && setting != "warning") {
    write(Level::warn,
          formatted("FUSEJIT_LOG is '{}'; it takes debug, info, warn or off", setting));
  }
  return Level::warn;
}

}  // namespace

bool enabled(Level level) {
  const ForkBarrier barrier;
  static const Level threshold = read_threshold();
  return level >= threshold;
}

void write(Level level, std::string_view message) {
  constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn};
  const ForkBarrier barrier;
  logger().log(levels.at(static_cast<std::size_t>(level)), message);
}

}  // namespace fusejit::log
