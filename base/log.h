// The daemon's log. It wraps spdlog, whose formatter takes seconds to compile in each file that
// includes it. Pass any text from users through Printable or Quote before logging it.
#pragma once

#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"

namespace tensoryard {

enum class LogLevel { kDebug, kInfo, kWarning, kError, kCritical };

bool ShouldLog(LogLevel level);
void WriteLogLine(LogLevel level, absl::string_view line);

template <typename... Args>
void Log(LogLevel level, const absl::FormatSpec<Args...>& format, const Args&... args) {
  if (ShouldLog(level)) WriteLogLine(level, absl::StrFormat(format, args...));
}

template <typename... Args>
void LogDebug(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(LogLevel::kDebug, format, args...);
}

template <typename... Args>
void LogInfo(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(LogLevel::kInfo, format, args...);
}

template <typename... Args>
void LogWarning(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(LogLevel::kWarning, format, args...);
}

template <typename... Args>
void LogError(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(LogLevel::kError, format, args...);
}

}  // namespace tensoryard
