#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "client/cpp/resource.h"

namespace tensoryard::client {

// For each limit, 0 is none.
struct StagingLayout {
  DTypeList dtypes;
  StringList names = {};  // Without these the components are "0", "1" and so on.
  // Whether the smallest key comes out first, or else the tuple that became complete first.
  bool ordered = true;
  int64_t capacity = 0;      // Of tuples that are ready or leased.
  int64_t memory_limit = 0;  // Of the bytes of all tuples but the failed.
  int64_t max_attempts = 5;  // After this many lost leases a tuple is set aside as failed.
  absl::Duration expire_after = absl::ZeroDuration();  // An incomplete tuple is dropped then.
};

using Components = std::map<std::string, Tensor, std::less<>>;

struct StagedTuple {
  int64_t key = 0;
  Components components;
  int64_t attempts = 0;  // How often it has been leased, this time included.
  int64_t lease_id = 0;  // 0 if it is under none.
};

struct PutOptions {
  // Components that the key has already stay as they are, where it would be ALREADY_EXISTS.
  bool exist_ok = false;
  CallOptions call = {};
};

struct TakeOptions {
  // The tuple comes back unless it is acknowledged within this. None removes it for good.
  std::optional<absl::Duration> lease = absl::Seconds(30);
  CallOptions call = {};
};

struct BatchSize {
  int64_t at_most = 1;
  std::optional<int64_t> at_least = {};  // Unset is `at_most`. A closed map gives what is left.
  std::optional<absl::Duration> within =
      {};  // After this, whatever is ready will do, even nothing.
};

struct StagingStats {
  int64_t ready = 0;
  int64_t leased = 0;
  int64_t incomplete = 0;
  int64_t failed = 0;
  int64_t expired = 0;      // The incomplete tuples that have ever been dropped for their age.
  int64_t waiting = 0;      // Producers and consumers.
  int64_t tuple_bytes = 0;  // What counts toward `memory_limit`.
  int64_t failed_bytes = 0;
  bool closed = false;
};

// Hands tuples of tensors from producers to consumers. Container::OpenStagingMap gives one.
//
// A call that waits has no deadline unless its options give one. It then fails with
// DEADLINE_EXCEEDED, says what it waited for, and has changed nothing.
class StagingMap : public Resource {
 public:
  const StagingLayout& layout() const { return layout_; }

  // Puts some or all components, and waits for room. FAILED_PRECONDITION once the map is closed.
  absl::Status Put(int64_t key, const Components& components, const PutOptions& options = {}) const;
  // The same as an op, for Client::Execute.
  Op PutOp(int64_t key, const Components& components, bool exist_ok = false) const;

  // These wait. OUT_OF_RANGE once the map is closed, and no such tuple is ready or can come back.
  absl::StatusOr<StagedTuple> Take(const TakeOptions& options = {}) const;
  absl::StatusOr<StagedTuple> TakeKey(int64_t key, const TakeOptions& options = {}) const;
  // No more than fit one message. If that is under `at_least` it is RESOURCE_EXHAUSTED, unless
  // `within` is set or the map is closed.
  absl::StatusOr<std::vector<StagedTuple>> TakeBatch(const BatchSize& size,
                                                     const TakeOptions& options = {}) const;
  // The tuple stays ready. Without a key it is the first in line.
  absl::StatusOr<StagedTuple> Peek(std::optional<int64_t> key,
                                   const CallOptions& options = {}) const;

  // Passes tuples to `work` until the map is closed and drained, and acknowledges each that it has
  // done. If it fails, that tuple is released and this gives its error. A thread renews the lease
  // for as long as `work` takes. If one is lost all the same, its tuple is done again.
  absl::Status Consume(const std::function<absl::Status(const StagedTuple&)>& work,
                       const TakeOptions& options = {}) const;

  // Both are ABORTED, and do nothing, if one of the leases has run out or been released. Both pass
  // over one that has been acknowledged.
  absl::Status Ack(absl::Span<const int64_t> leases, const CallOptions& options = {}) const;
  absl::Status Renew(absl::Span<const int64_t> leases, const CallOptions& options = {}) const;
  // Gives the tuples back now, which counts as an attempt.
  absl::Status Release(absl::Span<const int64_t> leases, const CallOptions& options = {}) const;

  // Passes copies of the tuples that are "incomplete", "ready", "leased" or "failed" to `visit`, by
  // key, and stops if it fails.
  absl::Status Scan(const std::string& state, const std::function<absl::Status(StagedTuple)>& visit,
                    const CallOptions& options = {}) const;
  // Makes a failed tuple ready, with no attempts. It waits for room.
  absl::Status Requeue(int64_t key, const CallOptions& options = {}) const;
  // Drops the failed and the incomplete tuples under these keys.
  absl::Status Discard(absl::Span<const int64_t> keys, const CallOptions& options = {}) const;
  absl::Status Clear(const CallOptions& options = {}) const;
  // For everyone and for good: producers fail, and consumers drain the map and stop.
  absl::Status Close(const CallOptions& options = {}) const;

  absl::StatusOr<StagingStats> Stats(const CallOptions& options = {}) const;

 private:
  friend class Container;

  StagingMap(std::shared_ptr<Connection> connection, const ResourceInfo& info);

  Op MapOp(const std::string& verb, std::optional<int64_t> key = {}) const;
  absl::Status Send(const std::string& verb, const std::string& input,
                    absl::Span<const int64_t> ids, const CallOptions& options) const;
  absl::StatusOr<std::vector<StagedTuple>> Fetch(Op take, const TakeOptions& options) const;
  std::vector<StagedTuple> ToTuples(const Outputs& outputs) const;

  StagingLayout layout_;
};

}  // namespace tensoryard::client
