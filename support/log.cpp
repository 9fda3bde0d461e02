#define FMT_HEADER_ONLY
#include "support/log.hpp"

#include <memory>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit::log {
namespace {

spdlog::level::level_enum to_spdlog(Level level) {
  switch (level) {
    case Level::debug:
      return spdlog::level::debug;
    case Level::info:
      return spdlog::level::info;
    case Level::warn:
      return spdlog::level::warn;
    case Level::off:
      break;
  }
  return spdlog::level::off;
}

spdlog::logger* make_logger() {
  auto* logger = new spdlog::logger("fusejit", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%n: %l: %v");
  const std::string setting = lower(environment("FUSEJIT_LOG").value_or("warn"));
  auto level = spdlog::level::from_str(setting);  // Gives `off` for a name it does not know.
  if (level == spdlog::level::off && setting != "off") {
    logger->warn("FUSEJIT_LOG is '{}'; it takes debug, info, warn or off", setting);
    level = spdlog::level::warn;
  }
  logger->set_level(level);
  return logger;
}

/// Never destroyed: other threads may log while the process exits.
spdlog::logger& logger() {
  static spdlog::logger* const instance = make_logger();
  return *instance;
}

}  // namespace

bool enabled(Level level) {
  const ForkBarrier barrier;
  return logger().should_log(to_spdlog(level));
}

void write(Level level, std::string_view message) {
  const ForkBarrier barrier;
  logger().log(to_spdlog(level), "{}", message);
}

}  // namespace fusejit::log
