// How the inputs of a request count toward the memory limit and the quotas.
#pragma once

#include "absl/types/span.h"
#include "kernels/op_call.h"

namespace tensoryard {

// Whether the op only reads or frees memory. Such an op may use the spare room above the memory
// limit, so it still runs when writes have filled the limit.
inline bool MayUseSpare(const OpDef& def) { return def.runs_as_read() || def.frees; }

// Checks that the inputs of `calls[0]`, which is about to run, fit the memory that this op may use.
// The check is needed because every request is received with a read's access to the spare room,
// before its ops and containers are known. With quotas, the inputs also move to the budget of
// `allocator`. The remaining `calls` are the ops that follow; their inputs count too if the first
// op can wait.
absl::Status ChargeInputs(absl::Span<OpCall> calls, const Allocator& allocator, bool has_quotas);

// Estimates the memory that a request holds while it waits, apart from its tensors' data.
int64_t WaitingBytes(const std::vector<OpCall>& calls);

}  // namespace tensoryard
