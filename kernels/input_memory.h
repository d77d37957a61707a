// How the inputs of a request count toward the memory limit and the quotas.
#pragma once

#include "absl/types/span.h"
#include "kernels/op_call.h"

namespace tensoryard {

// Whether the op only reads or frees memory, and so goes on when the memory limit has been reached.
inline bool MayUseSpare(const OpDef& def) { return def.runs_as_read() || def.frees; }

// Checks that the first of `calls`, which is about to run, may keep its inputs. A request is
// received as if it were a read, before it is known whose it is and what it does. With quotas, this
// also moves the inputs to the budget of `allocator`. The other calls are those that follow.
absl::Status ChargeInputs(absl::Span<OpCall> calls, const Allocator& allocator, bool has_quotas);

// Roughly what a request holds while it waits, apart from its tensors.
int64_t WaitingBytes(const std::vector<OpCall>& calls);

}  // namespace tensoryard
