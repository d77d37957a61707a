// Log setup for the daemon.
#pragma once

#include <string>

namespace tensoryard {

// Sends spdlog's lines, and those of gRPC and protobuf, to stderr.
void SetUpLogging(const std::string& level, bool as_json);

}  // namespace tensoryard
