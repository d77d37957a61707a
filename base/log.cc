#include "base/log.h"

#include <array>

#include "spdlog/spdlog.h"

namespace tensoryard {
namespace {

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err, spdlog::level::critical};
  return kLevels[static_cast<size_t>(level)];
}

}  // namespace

bool ShouldLog(LogLevel level) { return spdlog::should_log(ToSpdlog(level)); }

void WriteLogLine(LogLevel level, absl::string_view line) {
  spdlog::default_logger_raw()->log(ToSpdlog(level), {line.data(), line.size()});
}

}  // namespace tensoryard
