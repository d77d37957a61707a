// Converts an absl::Status for sending to a gRPC client.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "base/text.h"
#include "grpcpp/support/status.h"

namespace tensoryard {

// A status's message, cut to fit gRPC's 8 KiB of trailers even if every byte gets escaped.
inline std::string WireMessage(const absl::Status& status) {
  return std::string(Truncate(status.message(), 2000));
}

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), WireMessage(status)};
}

}  // namespace tensoryard
