// Helpers for building and passing on absl::Status values.
#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"

#define TY_RETURN_IF_ERROR(expression)                            \
  do {                                                            \
    if (absl::Status ty_status = (expression); !ty_status.ok()) { \
      return ty_status;                                           \
    }                                                             \
  } while (false)

#define TY_CONCAT_INNER(a, b) a##b
#define TY_CONCAT(a, b) TY_CONCAT_INNER(a, b)
#define TY_ASSIGN_OR_RETURN_INNER(result, target, ...) \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)

// Evaluates a StatusOr expression; returns its error or assigns its value to `target`.
#define TY_ASSIGN_OR_RETURN(target, ...) \
  TY_ASSIGN_OR_RETURN_INNER(TY_CONCAT(ty_result_, __COUNTER__), target, __VA_ARGS__)

namespace tensoryard {

template <typename... Args>
absl::Status Error(absl::StatusCode code, const absl::FormatSpec<Args...>& format,
                   const Args&... args) {
  return absl::Status(code, absl::StrFormat(format, args...));
}

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// Puts "`context`: " before an error's message. OK stays OK.
absl::Status Annotate(const absl::Status& status, absl::string_view context);

template <typename T>
absl::StatusOr<T> Annotate(absl::StatusOr<T> result, absl::string_view context) {
  if (result.ok()) return result;
  return Annotate(result.status(), context);
}

}  // namespace tensoryard
