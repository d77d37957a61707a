// Finds the containers that an op touches, and checks the caller's rights to them.
#pragma once

#include <optional>

#include "kernels/op_call.h"
#include "resources/access/access.h"

namespace tensoryard {

// Both functions require that the call's OutputRef inputs have been replaced by their values.

// Checks that `access` has the rights that the op's declaration implies, on the container of every
// resource input and on the container that the attributes name.
absl::Status Authorize(const Access& access, const OpCall& call);

// Returns the op's first resource input, or else the resource that its attributes name, which may
// be only a container. Returns nullopt for an op that only computes.
std::optional<Handle> SubjectOf(const OpCall& call);

}  // namespace tensoryard
