// The EffectLog that writes to the journal.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <list>
#include <map>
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

// Turns each group of changes into one journal record, according to its container's durability:
// `sync` waits for the disk, `journal` does not, and `memory` normally writes no record.
//
// A `memory` container is journaled while a Tail follows it. Those records form a *spool*, which
// recovery skips unless a later settings record *promotes* it. *Raising* a container, which changes
// its durability from `memory` to a stored level, uses a spool and a checkpoint in this way.
//
// Thread-safe. Append answers through its callback, and may write on the caller's thread.
// AppendSent blocks.
class DurableLog final : public EffectLog {
 public:
  // Follows one container's journal records for as long as the Tail exists. Meanwhile the container
  // is journaled even if its durability is `memory`, in a spool.
  class Tail {
   public:
    enum class Purpose {
      // Keeps the journal from being trimmed. The backup is aborted if it stalls, if the disk runs
      // short, or if a spooled write cannot be journaled; that write still succeeds.
      kBackup,
      // Makes checkpoints include the container, so that its spool can be promoted.
      kRaise,
    };

    Tail(DurableLog& log, std::string container, Purpose purpose);
    Tail(const Tail&) = delete;
    ~Tail();

    // The journal has every change of the container that is logged after this position.
    uint64_t start() const { return start_; }
    uint64_t spool() const { return spool_; }

    // Reports that the backup is still making progress. ABORTED if the log has aborted it.
    absl::Status Renew();
    // Ends the spool. Call it once every record that the backup needs has a journal position.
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

  // Nothing is recorded before Start or after Stop. Neither may race with a write to shared state.
  void Start(const Catalog& catalog, storage::Journal& journal);
  void Stop() { journal_ = nullptr; }

  void Append(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
              Callback<absl::StatusOr<uint64_t>> done) override;

  // Prepare and Submit are Append in two steps, so that the EffectStream can number the entry in
  // between. If the entry has no pieces, do not submit it, but call its `done` with 0.
  storage::Journal::Entry Prepare(absl::Span<const Change> changes,
                                  absl::Span<const Receipt> receipts,
                                  Callback<absl::StatusOr<uint64_t>> done);
  void Submit(storage::Journal::Entry entry) { journal_.load()->Append(std::move(entry)); }

  // A record that a standby has been sent.
  struct Sent {
    const storage::Record* header;
    absl::string_view bytes;
  };
  // For a standby: atomically journals the `records` of stored containers, and notes that the data
  // folder has reached `position`. No record may have settings. Blocks. Returns the journal
  // position, or 0 if all the records belong to `memory` containers.
  absl::StatusOr<uint64_t> AppendSent(absl::Span<const Sent> records,
                                      const StreamPosition& position);

  // A standby holds this mutex from logging records until it has applied them, one change at a
  // time. So any other holder, such as a checkpoint, never sees a record half applied.
  Mutex& replay_mutex() { return replay_mu_; }

  // The spool of each container that is being raised.
  std::map<std::string, uint64_t> Raising() const;
  // Returns the last journal position that no backup needs. First aborts the backups that have
  // stalled, or that would keep the journal from being trimmed through `needed_through`.
  uint64_t TrimLimit(uint64_t needed_through);
  // Counts the groups that deleted, replaced or abandoned something that may be stored.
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
  std::atomic<int> tail_count_ = 0;  // So that a write needs mu_ only while there is a Tail.
  Mutex replay_mu_;
  mutable Mutex mu_;
  std::list<Tail*> tails_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
