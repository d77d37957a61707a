#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace tensoryard {

// All of a file of settings, such as a certificate. It fails for one of more than 1 MiB.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

}  // namespace tensoryard
