#pragma once

#include <algorithm>

#include "resources/receipt.h"
#include "tensor/status.h"
#include "tensoryard/v1/ops.pb.h"

namespace tensoryard {

inline absl::StatusOr<RequestId> FromProto(const v1::RequestId& proto) {
  constexpr size_t kMaxClientBytes = 32;
  if (proto.client().size() > kMaxClientBytes) {
    return Invalid("a client id may have at most %d bytes, got %d", kMaxClientBytes,
                   proto.client().size());
  }
  if (!proto.client().empty() && proto.sequence() <= proto.acknowledged()) {
    return Invalid("a request's sequence must be above the %d that it acknowledges, got %d",
                   proto.acknowledged(), proto.sequence());
  }
  constexpr uint64_t kAncientMicros = uint64_t{1}
                                      << 50;  // Beyond the window, and far from overflow.
  return RequestId{proto.client(), proto.sequence(), proto.acknowledged(),
                   std::chrono::microseconds(std::min(proto.retry_age_micros(), kAncientMicros))};
}

}  // namespace tensoryard
