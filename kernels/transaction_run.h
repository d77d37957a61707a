// Internal to transactions: the kernel that runs one. transaction.h has the design.
#pragma once

#include "kernels/op_context.h"

namespace tensoryard {

absl::Status RunTransaction(OpContext& ctx);

// Prefixes an error with the op's index and name, in the form that BlamedOp reads.
absl::Status BlameOpOfTransaction(const absl::Status& status, const OpCall& call, size_t index);

}  // namespace tensoryard
