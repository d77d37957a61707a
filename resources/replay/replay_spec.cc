#include "resources/replay/replay_spec.h"

#include "resources/names.h"
#include "tensor/status.h"

namespace tensoryard {

absl::Status ReplaySpec::Complete() {
  constexpr int64_t kMaxCount = int64_t{1} << 40;
  if (dtypes.empty() || std::ssize(dtypes) > kMaxComponents)
    return Invalid("an item must have 1 to %d components, got %d", kMaxComponents, dtypes.size());
  if (capacity < 1 || capacity > kMaxCount)
    return Invalid("capacity must be from 1 to 2^40, got %d", capacity);
  if (min_size < 1 || min_size > capacity)
    return Invalid("min_size must be from 1 to the capacity, which is %d; got %d", capacity,
                   min_size);
  if (!(priority_exponent >= 0 && priority_exponent <= 100))
    return Invalid("priority_exponent must be from 0 to 100, got %g", priority_exponent);
  if (!(samples_per_insert >= 0 && samples_per_insert <= 1e6))
    return Invalid("samples_per_insert must be from 0 to a million, got %g", samples_per_insert);
  if (rate_slack < 1 || rate_slack > kMaxCount)
    return Invalid("rate_slack must be from 1 to 2^40, got %d", rate_slack);
  if (names.empty()) {
    for (size_t i = 0; i < dtypes.size(); ++i) names.push_back(std::to_string(i));
  }
  return CheckLabels("component", names, dtypes.size());
}

Attrs ReplaySpec::ToAttrs() const {
  return {{"dtypes", dtypes},        {"names", names},
          {"capacity", capacity},    {"priority_exponent", priority_exponent},
          {"min_size", min_size},    {"samples_per_insert", samples_per_insert},
          {"rate_slack", rate_slack}};
}

}  // namespace tensoryard
