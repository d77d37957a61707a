// The rules for container and resource names.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "tensor/value.h"

namespace tensoryard {

inline constexpr size_t kMaxContainerBytes = 255;
inline constexpr size_t kMaxNameBytes = 1024;

absl::Status CheckContainerName(absl::string_view container);
// Whether it is a container's name, or the start of one and then "*".
bool IsContainerPattern(absl::string_view pattern);

// Checks `handle` and fills in its default container. If `kind` is not empty, the handle must be
// of that kind or of none, and is given it.
absl::StatusOr<Handle> Canonical(Handle handle, absl::string_view kind);

// For the names of a resource's parts, such as a map's components: there must be `count`, all
// different, short and printable.
absl::Status CheckLabels(absl::string_view what, const StringList& labels, size_t count);

// Fails unless a resource's `spec` is the `wanted` one, and says how it differs.
absl::Status CheckSameSpec(const Attrs& spec, const Attrs& wanted);

}  // namespace tensoryard
