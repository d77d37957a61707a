// The record of recent requests, by which a retried write is applied only once.
#pragma once

#include <array>
#include <atomic>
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
// The clients are spread over *stripes*, each with its own lock, so they seldom wait for each
// other.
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
  int64_t bytes() const { return bytes_; }

 private:
  struct Client {
    std::string id;
    uint64_t acknowledged = 0;
    absl::btree_map<uint64_t, Receipt> receipts;  // By sequence.
    int64_t bytes = 0;
    int64_t bulk_bytes = 0;
    uint64_t bulk_place = 0;  // The client's key in `with_bulk`, while `bulk_bytes` > 0.
    Clock::time_point last_write;
  };
  using Clients = std::list<Client>;
  using Attempt = std::function<void()>;

  struct Stripe {
    mutable Mutex mu;
    Clients clients ABSL_GUARDED_BY(mu);  // By last write, oldest first.
    absl::flat_hash_map<absl::string_view, Clients::iterator> by_id ABSL_GUARDED_BY(mu);
    // The requests that are running, each with the retries that wait for it.
    absl::flat_hash_map<std::pair<std::string, uint64_t>, std::vector<Attempt>> running
        ABSL_GUARDED_BY(mu);
    absl::btree_map<uint64_t, Client*> with_bulk ABSL_GUARDED_BY(mu);  // Oldest first.
    // For the clients' `bytes`. The tensors of bulky results carry their own reservations.
    Reservation memory ABSL_GUARDED_BY(mu);
  };

  Stripe& StripeOf(absl::string_view client);
  absl::StatusOr<Receipt> Look(Stripe& stripe, const RequestId& id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stripe.mu);
  void Merge(Stripe& stripe, Client& client, const Receipt& receipt)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stripe.mu);
  void Acknowledge(Stripe& stripe, Client& client, uint64_t sequence)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stripe.mu);
  void Count(Stripe& stripe, Client& client, int64_t bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stripe.mu);
  // `sign` is 1 when the result is added, and -1 when it is removed.
  void CountResult(Stripe& stripe, Client& client, const Outputs& outputs, int sign)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stripe.mu);
  void GiveUpBulk(Stripe& stripe, Client& client) ABSL_EXCLUSIVE_LOCKS_REQUIRED(stripe.mu);
  void DropOldest(Stripe& stripe) ABSL_EXCLUSIVE_LOCKS_REQUIRED(stripe.mu);
  // Drops the oldest results and clients of all stripes, until the ledger is within its limits and
  // no client has expired. The client `kept` stays.
  void Shed(absl::string_view kept, Clock::time_point now);

  const int64_t max_bytes_;
  const int64_t max_bulk_bytes_;
  ThreadPool& pool_;
  const std::function<Clock::time_point()> now_;

  std::array<Stripe, 32> stripes_;
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> bulk_bytes_ = 0;
  std::atomic<uint64_t> next_bulk_place_ = 0;
  // No client expires before this.
  std::atomic<Clock::time_point> first_expiry_ = Clock::time_point::min();
  // The last write of the newest client that was dropped because the ledger was full.
  std::atomic<Clock::time_point> forgotten_until_ = Clock::time_point::min();
};

}  // namespace tensoryard
