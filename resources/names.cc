#include "resources/names.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "tensor/status.h"
#include "tensor/text.h"

namespace tensoryard {

absl::Status CheckContainerName(absl::string_view container) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("._-/", c);
  };
  if (container.empty() || container.size() > kMaxContainerBytes ||
      absl::StrContains("_-/", container.front()) ||
      !std::all_of(container.begin(), container.end(), allowed)) {
    return Invalid(
        "a container name must be 1 to %d letters, digits and \"._-/\", starting with a letter, a "
        "digit or \".\"; got %s",
        kMaxContainerBytes, Quote(container));
  }
  return absl::OkStatus();
}

absl::StatusOr<Handle> Canonical(Handle handle, absl::string_view kind) {
  if (handle.container.empty()) handle.container = std::string(kDefaultContainer);
  TY_RETURN_IF_ERROR(CheckContainerName(handle.container));
  if (handle.name.size() > kMaxNameBytes || HasControlCharacter(handle.name) ||
      !IsUtf8(handle.name)) {
    return Invalid(
        "a resource name must be at most %d bytes of UTF-8 without control characters; got %s "
        "(%d bytes)",
        kMaxNameBytes, Quote(handle.name), handle.name.size());
  }
  if (handle.kind.empty()) handle.kind = std::string(kind);
  if (!kind.empty() && handle.kind != kind) {
    return Invalid("expected a %s, got %s", kind, handle.ToString());
  }
  return handle;
}

}  // namespace tensoryard
