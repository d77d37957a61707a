// Reads small configuration and marker files.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace tensoryard {

// Returns the whole contents of a file, such as a certificate. INVALID_ARGUMENT if it is over 1
// MiB.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

}  // namespace tensoryard
