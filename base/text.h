// Showing users' text and sizes in messages, logs and terminals.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

namespace tensoryard {

bool IsUtf8(absl::string_view text);

// Whether UTF-8 `text` holds a C0 or C1 control character.
bool HasControlCharacter(absl::string_view text);

// The longest prefix of at most `max_bytes` that does not split a UTF-8 character.
absl::string_view Truncate(absl::string_view text, size_t max_bytes);

// `text` itself if it is printable UTF-8, otherwise with C escapes.
std::string Printable(absl::string_view text);

// Returns Printable(text) in double quotes, cut to the first 200 bytes of `text`.
std::string Quote(absl::string_view text);

// Whether `name` equals `pattern`. A pattern that ends in "*" matches any name with that prefix.
bool MatchesPattern(absl::string_view pattern, absl::string_view name);

// For example "512 B" or "1.5 MiB".
std::string FormatBytes(int64_t bytes);

}  // namespace tensoryard
