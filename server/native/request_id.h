// Converts the request ids by which the daemon recognizes retries.
#pragma once

#include <algorithm>

#include "resources/access/access.h"
#include "resources/commit/receipt.h"
#include "tensor/status.h"
#include "tensoryard/v1/ops.pb.h"

namespace tensoryard {

// Converts a duration sent by a client, capped at about 35 years so that no clock overflows.
inline std::chrono::microseconds FromMicros(uint64_t micros) {
  return std::chrono::microseconds(std::min(micros, uint64_t{1} << 50));
}

// Validates a request id, and prefixes its client id with the name of the caller's token. A caller
// therefore cannot get another caller's results by reusing that caller's ids.
inline absl::StatusOr<RequestId> FromProto(const v1::RequestId& proto, const Access& caller) {
  constexpr size_t kMaxClientBytes = 32;
  if (proto.client().size() > kMaxClientBytes) {
    return Invalid("a client id may have at most %d bytes, got %d", kMaxClientBytes,
                   proto.client().size());
  }
  if (!proto.client().empty() && proto.sequence() <= proto.acknowledged()) {
    return Invalid("a request's sequence must be above the %d that it acknowledges, got %d",
                   proto.acknowledged(), proto.sequence());
  }
  const bool is_plain = proto.client().empty() || caller.name().empty();
  return RequestId{is_plain ? proto.client() : caller.name() + ":" + proto.client(),
                   proto.sequence(), proto.acknowledged(), FromMicros(proto.retry_age_micros())};
}

}  // namespace tensoryard
