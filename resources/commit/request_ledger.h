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

// Remembers how far each request has got, so that a retry does not repeat its writes. Thread-safe.
//
// A receipt goes when its client acknowledges it, when it is twice as old as the retry window, or,
// oldest client first, when the ledger is full. A retry that it can no longer judge is refused.
//
// Bulky results, such as tuples that were taken without a lease, have room of their own. When that
// is full, the oldest are given up and their receipts stay.
class RequestLedger {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::minutes kRetryWindow{10};

  struct Contents {
    std::vector<Receipt> receipts;
    // How long ago the newest receipt was earned that has been given up for room.
    std::optional<Clock::duration> forgotten_ago;
  };

  // Both must outlive it. It takes up to a thirty-second of the budget, and a sixteenth for bulky
  // results.
  RequestLedger(MemoryBudget& budget, ThreadPool& pool,
                std::function<Clock::time_point()> now = Clock::now);

  // Calls `start` once no other attempt at this request is running, with what earlier attempts
  // have done. Unless it gets an error, End must follow. An id without a client is always new.
  void Begin(const RequestId& id, std::function<void(absl::StatusOr<Receipt>)> start);
  void End(const RequestId& id);

  // Merges with the request's earlier receipts, whose results it may replace. Adding one twice is
  // harmless.
  void Add(const Receipt& receipt);
  // As the request's receipts have it.
  uint32_t OpsDone(const RequestId& id);
  void NoteForgotten(Clock::duration ago);
  // For when the writes that earned them have been dropped.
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
    uint64_t bulk_place = 0;  // In with_bulk_, while it has any.
    Clock::time_point last_write;
  };
  using Clients = std::list<Client>;
  using Attempt = std::function<void()>;

  absl::StatusOr<Receipt> Look(const RequestId& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Acknowledge(Client& client, uint64_t sequence) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Count(Client& client, int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // `sign` is 1 for a result that comes, and -1 for one that goes.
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
  // Their tensors carry their own reservations.
  int64_t bulk_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  absl::btree_map<uint64_t, Client*> with_bulk_ ABSL_GUARDED_BY(mu_);  // Oldest first.
  Reservation memory_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
