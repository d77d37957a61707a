// The record of recent requests, by which a retried write is applied only once.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/thread_pool.h"
#include "resources/commit/receipt.h"
#include "tensor/memory.h"

namespace tensoryard {

// Remembers how far each request has got, as a Receipt, so that a retry does not repeat its writes.
// A request runs between Begin and End, and the Committer adds its receipts as its writes apply.
//
// A receipt is dropped when its client acknowledges it, when the client has not written for twice
// the retry window, or, oldest client first, when the ledger is full. A retry whose receipt may
// have been dropped fails with UNKNOWN and is not run again.
//
// Bulky results, such as tuples that were taken without a lease, have a separate memory limit.
// Beyond that limit, the oldest results are dropped and their receipts stay.
//
// Thread-safe. No method blocks: a retry that must wait for an earlier attempt resumes on the pool.
class RequestLedger {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::minutes kRetryWindow{10};

  struct Contents {
    std::vector<Receipt> receipts;
    // The age of the newest receipt that was dropped because the ledger was full, if any.
    std::optional<Clock::duration> forgotten_ago;
  };

  // `budget` and `pool` must outlive the ledger. It uses up to 1/32 of the budget for receipts, and
  // up to 1/16 for bulky results.
  RequestLedger(MemoryBudget& budget, ThreadPool& pool,
                std::function<Clock::time_point()> now = Clock::now);

  // Calls `start`, once no other attempt at this request is running, with the receipt of the
  // earlier attempts. Unless `start` gets an error, the caller must call End. An id without a
  // client always counts as a new request.
  void Begin(const RequestId& id, std::function<void(absl::StatusOr<Receipt>)> start);
  void End(const RequestId& id);

  // Merges `receipt` with the request's earlier receipts, and may replace their results. Adding a
  // receipt twice is harmless.
  void Add(const Receipt& receipt);
  // The `ops_done` of the request's receipt, or 0 if it has none.
  uint32_t OpsDone(const RequestId& id);
  void NoteForgotten(Clock::duration ago);
  // Drops all receipts. Call it when the writes that they record have been discarded.
  void Clear();

  Contents contents() const;
  int64_t bytes() const;

 private:
  struct Client {
    std::string id;
    uint64_t acknowledged = 0;
    absl::btree_map<uint64_t, Receipt> receipts;  // By sequence.
    int64_t bytes = 0;
    int64_t bulk_bytes = 0;
    uint64_t bulk_place = 0;  // The client's key in `with_bulk_`, while `bulk_bytes` > 0.
    Clock::time_point last_write;
  };
  using Clients = std::list<Client>;
  using Attempt = std::function<void()>;

  absl::StatusOr<Receipt> Look(const RequestId& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Acknowledge(Client& client, uint64_t sequence) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Count(Client& client, int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // `sign` is 1 when the result is added, and -1 when it is removed.
  void CountResult(Client& client, const Outputs& outputs, int sign)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void GiveUpBulk(Client& client) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Forget(Clock::time_point now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const int64_t max_bytes_;
  const int64_t max_bulk_bytes_;
  ThreadPool& pool_;
  const std::function<Clock::time_point()> now_;

  mutable Mutex mu_;
  Clients clients_ ABSL_GUARDED_BY(mu_);  // By last write, oldest first.
  absl::flat_hash_map<absl::string_view, Clients::iterator> by_id_ ABSL_GUARDED_BY(mu_);
  // The requests that are running, each with the retries that wait for it.
  absl::flat_hash_map<std::pair<std::string, uint64_t>, std::vector<Attempt>> running_
      ABSL_GUARDED_BY(mu_);
  std::optional<Clock::time_point> forgotten_until_ ABSL_GUARDED_BY(mu_);
  int64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
  // Not part of `memory_`: the tensors of bulky results carry their own reservations.
  int64_t bulk_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  absl::btree_map<uint64_t, Client*> with_bulk_ ABSL_GUARDED_BY(mu_);  // Oldest first.
  Reservation memory_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
