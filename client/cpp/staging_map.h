// The client of a staging map.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "client/cpp/resource.h"

namespace tensoryard::client {

// A staging map's components and limits. A limit of 0 means no limit.
struct StagingLayout {
  DTypeList dtypes;
  StringList names = {};  // Without these the components are "0", "1" and so on.
  // If true, the smallest key is taken first. If false, the tuple that became complete first is.
  bool ordered = true;
  int64_t capacity = 0;      // The most tuples that may be ready or leased.
  int64_t memory_limit = 0;  // The most bytes of tuples, not counting failed ones.
  int64_t max_attempts = 5;  // After this many lost leases a tuple is set aside as failed.
  // How long an incomplete tuple is kept before it is dropped.
  absl::Duration expire_after = absl::ZeroDuration();
  int64_t group_size = 0;  // Unless it is 0, tuples are taken in whole groups of this many.
};

struct StagedTuple {
  int64_t key = 0;
  Components components;
  int64_t attempts = 0;  // How often it has been leased, this time included.
  int64_t lease_id = 0;  // 0 if the tuple is not leased.
  std::optional<int64_t> group = {};
  std::optional<int64_t> version = {};
};

struct PutOptions {
  // If true, components that the key already has are left unchanged. If false, putting one again is
  // ALREADY_EXISTS.
  bool exist_ok = false;
  CallOptions call = {};
  std::optional<int64_t> group = {};    // A map with a `group_size` needs it in a key's first put.
  std::optional<int64_t> version = {};  // See SetMinVersion.
};

struct TakeOptions {
  // The tuple returns to the map unless it is acknowledged within this time. With nullopt, taking
  // the tuple removes it for good.
  std::optional<absl::Duration> lease = absl::Seconds(30);
  CallOptions call = {};
  bool allow_failed = false;  // For Consume: whether it may end with OK while tuples have failed.
  // With `lacking`, it leases incomplete tuples with and without these components, for Fill.
  StringList having = {};
  StringList lacking = {};
};

struct BatchSize {
  int64_t at_most = 1;
  std::optional<int64_t> at_least = {};  // Unset is `at_most`. A closed map gives what is left.
  // After this long, take whatever is ready, even nothing.
  std::optional<absl::Duration> within = {};
};

struct StagingStats {
  int64_t ready = 0;
  int64_t leased = 0;
  int64_t incomplete = 0;
  int64_t failed = 0;
  int64_t expired = 0;      // The incomplete tuples that have ever been dropped for their age.
  int64_t waiting = 0;      // Producers and consumers that are waiting.
  int64_t tuple_bytes = 0;  // What counts toward `memory_limit`.
  int64_t failed_bytes = 0;
  bool closed = false;
  int64_t stale = 0;            // The tuples that have ever been dropped for their version.
  int64_t in_short_groups = 0;  // The ready tuples that wait for the rest of their group.
};

// Hands tuples of tensors from producers to consumers. Container::OpenStagingMap gives one.
//
// A *tuple* is an int64 key and a fixed set of named tensors, its *components*. It is *incomplete*
// until all components have been put, and then *ready*. Taking it makes it *leased* until the
// consumer acknowledges it. If the lease runs out or is released, the tuple is ready again, or
// *failed* after `max_attempts` leases.
//
// A call that waits has no deadline unless its options give a timeout. At the timeout it fails with
// DEADLINE_EXCEEDED, says what it waited for, and has changed nothing.
class StagingMap : public Resource {
 public:
  const StagingLayout& layout() const { return layout_; }

  // Puts some or all components, and waits for room. FAILED_PRECONDITION once the map is closed.
  absl::Status Put(int64_t key, const Components& components, const PutOptions& options = {}) const;
  // Returns Put as an op, for Client::Execute.
  Op PutOp(int64_t key, const Components& components, bool exist_ok = false) const;
  Op PutOp(int64_t key, const Components& components, const PutOptions& options) const;

  // Adds components to a tuple that was taken with `lacking`, and acknowledges its lease. ABORTED,
  // with nothing added, if the lease has been lost.
  absl::Status Fill(const StagedTuple& leased, const Components& components,
                    const CallOptions& options = {}) const;
  Op FillOp(const StagedTuple& leased, const Components& components) const;

  // These wait for the next ready tuple, or for the tuple under `key`. OUT_OF_RANGE once the map is
  // closed and no such tuple is ready or can return from a lease.
  absl::StatusOr<StagedTuple> Take(const TakeOptions& options = {}) const;
  absl::StatusOr<StagedTuple> TakeKey(int64_t key, const TakeOptions& options = {}) const;
  // Takes several tuples, but no more than fit in one message. If fewer than `at_least` fit, it is
  // RESOURCE_EXHAUSTED, unless `within` is set or the map is closed.
  absl::StatusOr<std::vector<StagedTuple>> TakeBatch(const BatchSize& size,
                                                     const TakeOptions& options = {}) const;
  // Like TakeBatch, for whole groups, which `size` counts. Each group's tuples are side by side.
  absl::StatusOr<std::vector<StagedTuple>> TakeGroups(const BatchSize& size,
                                                      const TakeOptions& options = {}) const;
  // From now on, drops each ready tuple whose version is older, or each whole group that has one.
  absl::Status SetMinVersion(int64_t version, const CallOptions& options = {}) const;
  // Waits for a tuple and returns a copy, leaving it ready. Without a key, it returns the tuple
  // that Take would.
  absl::StatusOr<StagedTuple> Peek(std::optional<int64_t> key,
                                   const CallOptions& options = {}) const;

  // Calls `work` on tuples until the map is closed and drained, and acknowledges each tuple that
  // succeeds. If `work` fails, its tuple is released and the error is returned. A background thread
  // renews the lease while `work` runs. If a lease is lost anyway, its tuple is delivered again.
  // FAILED_PRECONDITION at the end if the map has failed tuples, unless `options` allows those.
  absl::Status Consume(const std::function<absl::Status(const StagedTuple&)>& work,
                       const TakeOptions& options = {}) const;

  // Ack removes leased tuples for good, and Renew extends their leases. Both are ABORTED, and do
  // nothing, if any of the leases has run out or been released. Both ignore a lease that has
  // already been acknowledged.
  absl::Status Ack(absl::Span<const int64_t> leases, const CallOptions& options = {}) const;
  absl::Status Renew(absl::Span<const int64_t> leases, const CallOptions& options = {}) const;
  // Gives the tuples back now, which counts as an attempt.
  absl::Status Release(absl::Span<const int64_t> leases, const CallOptions& options = {}) const;
  // Ack and Release as ops. In Container::Transact, a second acknowledgement is ABORTED too.
  Op AckOp(absl::Span<const int64_t> leases) const { return ListOp("Ack", "leases", leases); }
  Op ReleaseOp(absl::Span<const int64_t> leases) const {
    return ListOp("Release", "leases", leases);
  }

  // Calls `visit` with a copy of each tuple in `state`, in key order, and stops if `visit` fails.
  // `state` is "incomplete", "ready", "leased" or "failed".
  absl::Status Scan(const std::string& state, const std::function<absl::Status(StagedTuple)>& visit,
                    const CallOptions& options = {}) const;
  // Makes a failed tuple ready again, and resets its attempts. Waits for room.
  absl::Status Requeue(int64_t key, const CallOptions& options = {}) const;
  // Drops the failed and the incomplete tuples under these keys.
  absl::Status Discard(absl::Span<const int64_t> keys, const CallOptions& options = {}) const;
  absl::Status Clear(const CallOptions& options = {}) const;
  // Closes the map permanently for all clients: producers fail, and consumers drain it and stop.
  absl::Status Close(const CallOptions& options = {}) const;

  absl::StatusOr<StagingStats> Stats(const CallOptions& options = {}) const;

 private:
  friend class Container;

  StagingMap(std::shared_ptr<Connection> connection, const ResourceInfo& info);

  Op MapOp(const std::string& verb, std::optional<int64_t> key = {}) const;
  Op BatchOp(const BatchSize& size) const;
  Op ListOp(const std::string& verb, const std::string& input, absl::Span<const int64_t> ids) const;
  absl::StatusOr<std::vector<StagedTuple>> Fetch(Op take, const TakeOptions& options) const;
  absl::Status CheckNoneFailed() const;
  std::vector<StagedTuple> ToTuples(const Outputs& outputs) const;

  StagingLayout layout_;
};

}  // namespace tensoryard::client
