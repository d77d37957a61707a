#include "resources/names.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {

absl::Status CheckContainerName(absl::string_view container) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("._-/", c);
  };
  if (container.empty() || container.size() > kMaxContainerBytes ||
      absl::StrContains("_-/", container.front()) || !std::ranges::all_of(container, allowed)) {
    return Invalid(
        "a container name must be 1 to %d letters, digits and \"._-/\", starting with a letter, a "
        "digit or \".\"; got %s",
        kMaxContainerBytes, Quote(container));
  }
  return absl::OkStatus();
}

bool IsContainerPattern(absl::string_view pattern) {
  return pattern == "*" || CheckContainerName(absl::StripSuffix(pattern, "*")).ok();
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

absl::Status CheckLabels(absl::string_view what, const StringList& labels, size_t count) {
  // A resource's labels must all fit in one page of a listing, even at the lowest message limit.
  constexpr size_t kMaxLabelBytes = 256;
  constexpr size_t kMaxTotalBytes = 128 << 10;
  if (labels.size() != count) {
    return Invalid("expected a name for each of %d %ss, got %d", count, what, labels.size());
  }
  absl::flat_hash_set<absl::string_view> seen;
  size_t total = 0;
  for (const std::string& label : labels) {
    if (label.empty() || label.size() > kMaxLabelBytes || !IsUtf8(label) ||
        HasControlCharacter(label)) {
      return Invalid(
          "a %s's name must be 1 to %d bytes of UTF-8 without control characters; got %s", what,
          kMaxLabelBytes, Quote(label));
    }
    if (!seen.insert(label).second) return Invalid("two %ss are called %s", what, Quote(label));
    total += label.size();
    if (total > kMaxTotalBytes) {
      return Invalid("the names of its %ss may take %s in all", what, FormatBytes(kMaxTotalBytes));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSameSpec(const Attrs& spec, const Attrs& wanted) {
  std::string differences;
  for (const auto& [name, value] : wanted) {
    if (spec.at(name) == value) continue;
    absl::StrAppend(&differences, differences.empty() ? "" : "; ", name, " ",
                    AttrString(spec.at(name)), ", not ", AttrString(value));
  }
  return differences.empty() ? absl::OkStatus() : Invalid("it exists with %s", differences);
}

}  // namespace tensoryard
