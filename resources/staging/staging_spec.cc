#include "resources/staging/staging_spec.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "resources/names.h"
#include "tensor/status.h"

namespace tensoryard {

using Seconds = std::chrono::duration<double>;

absl::Status StagingSpec::Complete() {
  if (dtypes.empty() || width() > kMaxComponents) {
    return Invalid("a tuple must have 1 to %d components, got %d", kMaxComponents, width());
  }
  for (const auto& [name, value] : {std::pair("capacity", capacity),
                                    {"memory_limit", memory_limit},
                                    {"max_attempts", max_attempts}}) {
    if (value < 0) return Invalid("%s must be 0, for no limit, or more; got %d", name, value);
  }
  if (group_size < 0 ||
      group_size > (capacity != 0 ? std::min(capacity, kMaxGroupSize) : kMaxGroupSize)) {
    return Invalid("group_size must be from 0 to %d, and within the capacity; got %d",
                   kMaxGroupSize, group_size);
  }
  TY_RETURN_IF_ERROR(DurationFromSeconds("expire_after", Seconds(expire_after).count()).status());
  if (names.empty()) {
    for (int64_t i = 0; i < width(); ++i) names.push_back(absl::StrCat(i));
  }
  return CheckLabels("component", names, dtypes.size());
}

Attrs StagingSpec::ToAttrs() const {
  return {{"dtypes", dtypes},
          {"names", names},
          {"capacity", capacity},
          {"memory_limit", memory_limit},
          {"max_attempts", max_attempts},
          {"expire_after", Seconds(expire_after).count()},
          {"group_size", group_size}};
}

absl::Status StagingSpec::CheckSelection(absl::Span<const int64_t> indices,
                                         const DTypeList& given) const {
  const bool is_rising =
      std::adjacent_find(indices.begin(), indices.end(), std::greater_equal()) == indices.end();
  if (indices.empty() || !is_rising || indices.front() < 0 || indices.back() >= width()) {
    return Invalid("indices must be one or more of 0 to %d, in rising order; got [%s%s]",
                   width() - 1, absl::StrJoin(indices.subspan(0, 16), ","),
                   indices.size() > 16 ? ",..." : "");
  }
  if (given.size() != indices.size()) {
    return Invalid("expected %d components (%s), got %d", indices.size(), ComponentNames(indices),
                   given.size());
  }
  for (size_t i = 0; i < indices.size(); ++i) {
    if (given[i] == dtypes[indices[i]]) continue;
    return Invalid("component %s is %s, got %s", Quote(names[indices[i]]),
                   DTypeName(dtypes[indices[i]]), DTypeName(given[i]));
  }
  return absl::OkStatus();
}

std::string StagingSpec::ComponentNames(absl::Span<const int64_t> indices) const {
  constexpr size_t kMaxShown = 8;
  std::string text = absl::StrJoin(indices.subspan(0, kMaxShown), ", ",
                                   [&](std::string* out, int64_t i) { *out += Quote(names[i]); });
  if (indices.size() > kMaxShown)
    absl::StrAppend(&text, " and ", indices.size() - kMaxShown, " more");
  return text;
}

}  // namespace tensoryard
