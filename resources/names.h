// The rules for container and resource names.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "tensor/value.h"

namespace tensoryard {

inline constexpr size_t kMaxContainerBytes = 255;
inline constexpr size_t kMaxNameBytes = 1024;

absl::Status CheckContainerName(absl::string_view container);
// Whether `pattern` is a container name, a prefix of one followed by "*", or just "*".
bool IsContainerPattern(absl::string_view pattern);

// Validates `handle` and fills in the default container. `kind`, such as "dataset", fills in an
// empty `handle.kind`, and any other kind is an error. An empty `kind` accepts all.
absl::StatusOr<Handle> Canonical(Handle handle, absl::string_view kind);

// Checks the names of a resource's parts, such as a staging map's components: there must be `count`
// of them, all distinct, short and printable. Errors call a part `what`.
absl::Status CheckLabels(absl::string_view what, const StringList& labels, size_t count);

// Fails, listing the differences, unless `spec` has the value of every attribute in `wanted`.
// Throws if `spec` lacks one of those attributes.
absl::Status CheckSameSpec(const Attrs& spec, const Attrs& wanted);

}  // namespace tensoryard
