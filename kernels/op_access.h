// The containers that an op concerns, and the one check of a caller's rights to them.
#pragma once

#include <optional>
#include <string>

#include "kernels/op_call.h"
#include "resources/access/access.h"

namespace tensoryard {

// For both, the call's inputs must be values, not outputs of other ops.

// It follows from the declaration: every resource input counts, and the container that the
// attributes name.
absl::Status Authorize(const Access& access, const OpCall& call);

// The resource that the op is about, or only its container. None if it only computes.
std::optional<Handle> SubjectOf(const OpCall& call);

}  // namespace tensoryard
