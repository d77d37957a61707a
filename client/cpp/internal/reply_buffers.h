// Reuses the memory that large replies are received into.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "tensor/tensor.h"

namespace tensoryard::client {

// Returns a uint8 vector to receive a reply into. Thread-safe.
//
// malloc hands large blocks back to the kernel, and the page faults of a fresh one can double the
// time of a lookup. malloc's thresholds belong to the program, so the library keeps up to 32 MiB of
// blocks itself, and reuses a block once no tensor shares it.
absl::StatusOr<Tensor> AllocateReply(int64_t bytes);

}  // namespace tensoryard::client
