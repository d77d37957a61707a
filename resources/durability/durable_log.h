#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "resources/catalog.h"
#include "resources/commit/effect.h"
#include "resources/durability/stream_position.h"
#include "storage/journal.h"

namespace tensoryard {

namespace storage {
class Record;
}

// Turns each group of changes into a journal record, as its container's durability asks.
// Thread-safe.
class DurableLog final : public EffectLog {
 public:
  // Follows one container from the moment that it is made. Meanwhile the container is journaled
  // even if its durability is `memory`; those records are a spool, which recovery passes over.
  class Tail {
   public:
    enum class Purpose {
      // Keeps the journal from being trimmed. It gives way, rather than fail a `memory` write or
      // hold the journal for a reader that has stalled.
      kBackup,
      // Makes checkpoints take the container in, so that its spool can be promoted.
      kRaise,
    };

    Tail(DurableLog& log, std::string container, Purpose purpose);
    Tail(const Tail&) = delete;
    ~Tail();

    // The journal has every change of the container that is logged after this position.
    uint64_t start() const { return start_; }
    uint64_t spool() const { return spool_; }

    // Says that it is still making progress. ABORTED if it has had to give way.
    absl::Status Renew();
    // It needs no records beyond those that have their positions.
    void StopSpooling();

   private:
    friend class DurableLog;

    DurableLog& log_;
    const std::string container_;
    const Purpose purpose_;
    const uint64_t spool_;
    uint64_t start_ = 0;
    // Guarded by the log's lock.
    std::chrono::steady_clock::time_point renewed_;
    bool is_spooling_ = true;
    absl::Status status_;
  };

  explicit DurableLog(MemoryBudget& budget) : budget_(budget) {}

  // Until this, and again after Stop, nothing is recorded. Neither may race with a shared write.
  void Start(const Catalog& catalog, storage::Journal& journal);
  void Stop() { journal_ = nullptr; }

  void Append(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
              Callback<absl::StatusOr<uint64_t>> done) override;

  // Append in two steps, for the EffectStream, which numbers the entry in between. If the entry has
  // no pieces, the journal does not need it, and the caller must call its `done` with 0.
  storage::Journal::Entry Prepare(absl::Span<const Change> changes,
                                  absl::Span<const Receipt> receipts,
                                  Callback<absl::StatusOr<uint64_t>> done);
  void Submit(storage::Journal::Entry entry) { journal_.load()->Append(std::move(entry)); }

  // A record that a standby has been sent.
  struct Sent {
    const storage::Record* header;
    absl::string_view bytes;
  };
  // Journals those of `records` that are to be stored, all or none, and notes that the folder has
  // reached `position`. None may have settings. Blocks, and gives their place in the journal, or 0
  // if they are all of `memory` containers.
  absl::StatusOr<uint64_t> AppendSent(absl::Span<const Sent> records,
                                      const StreamPosition& position);

  // A standby holds this from logging records until it has applied them, which it does one change
  // at a time. So whoever else holds it sees only whole records.
  Mutex& replay_mutex() { return replay_mu_; }

  // The spool of each container that is being raised.
  std::map<std::string, uint64_t> Raising() const;
  // The last position that no follower needs, once those that would keep the journal from being
  // trimmed through `needed_through` have given way.
  uint64_t TrimLimit(uint64_t needed_through);
  // How often something that may be stored has been deleted, replaced or abandoned.
  int64_t drop_count() const { return drop_count_; }
  // The sum of Effect::repeated_bytes over all that has been logged.
  int64_t repeated_bytes() const { return repeated_bytes_; }

 private:
  struct Spool {
    uint64_t id = 0;
    bool is_required = false;
  };

  Spool SpoolOf(const std::string& container) const;
  void BreakSpool(const std::string& container, const absl::Status& cause);

  MemoryBudget& budget_;
  const Catalog* catalog_ = nullptr;
  std::atomic<storage::Journal*> journal_ = nullptr;
  std::atomic<int64_t> drop_count_ = 0;
  std::atomic<int64_t> repeated_bytes_ = 0;
  Mutex replay_mu_;
  mutable Mutex mu_;
  std::list<Tail*> followers_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
