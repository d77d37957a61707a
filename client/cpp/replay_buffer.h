// The client of a replay buffer.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "client/cpp/resource.h"

namespace tensoryard::client {

// A replay buffer's components and settings, which docs/replay.md explains.
struct ReplayLayout {
  DTypeList dtypes;
  StringList names = {};  // Without these the components are "0", "1" and so on.
  int64_t capacity = 0;
  double priority_exponent = 1;
  int64_t min_size = 1;
  double samples_per_insert = 0;
  int64_t rate_slack = 1024;
};

struct ReplayBatch {
  Components components;  // The first axis of each runs over the items.
  std::vector<int64_t> keys;
  std::vector<double> probabilities;  // The chance that one draw had of giving each item.
  int64_t buffer_size = 0;
};

// The last `capacity` items that were added, to be sampled by priority. Container::OpenReplayBuffer
// gives one. Add and Sample may wait, and have no deadline unless their options give a timeout.
class ReplayBuffer : public Resource {
 public:
  const StringList& names() const { return names_; }

  // Adds the items along the first axis of `batch`, and returns the first of their consecutive
  // keys. Without `priorities`, they get the highest so far.
  absl::StatusOr<int64_t> Add(const Components& batch, absl::Span<const double> priorities = {},
                              const CallOptions& options = {}) const;
  // Draws `count` items with replacement.
  absl::StatusOr<ReplayBatch> Sample(int64_t count, const CallOptions& options = {}) const;
  // Ignores the items that are gone.
  absl::Status UpdatePriorities(absl::Span<const int64_t> keys, absl::Span<const double> priorities,
                                const CallOptions& options = {}) const;

  // Add and UpdatePriorities as ops, for Container::Transact.
  absl::StatusOr<Op> AddOp(const Components& batch, absl::Span<const double> priorities = {}) const;
  Op UpdatePrioritiesOp(absl::Span<const int64_t> keys, absl::Span<const double> priorities) const;

 private:
  friend class Container;

  ReplayBuffer(std::shared_ptr<Connection> connection, const ResourceInfo& info)
      : Resource(std::move(connection), info.handle),
        names_(std::get<StringList>(info.spec.at("names"))) {}

  StringList names_;
};

}  // namespace tensoryard::client
