// The stream of changes that a primary sends to its standbys, and to another shard in a move.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "resources/catalog.h"
#include "resources/commit/effect.h"
#include "resources/durability/stream_position.h"

namespace tensoryard {

class DurableLog;

// The EffectLog of a daemon in a cluster. It wraps the DurableLog, and adds replication.
//
// On a primary, which *leads*, the stream numbers each group of changes as it hands the group to
// the journal, and the journal stores that StreamPosition with the group. So a data folder always
// holds a prefix of the stream, and knows which. Once the journal has answered, the group's record
// becomes an *item*, which standbys and moves fetch through a Reader. The group is not applied
// until the *required* readers have acknowledged its item, so no read sees a write that a failover
// could lose. (With asynchronous replication, groups do not wait.) A standby *follows*: it adopts
// the primary's items.
//
// A data folder does not hold the `memory` containers. A restarted daemon therefore *lacks memory*
// until it has been sent those containers, or has begun to lead without them.
//
// Thread-safe. Reader::Read, FinishWrites and AwaitReaders block.
class EffectStream final : public EffectLog {
 public:
  struct Item {
    StreamPosition position;
    std::string record;
    Instant added = Now();
  };
  using ItemPtr = std::shared_ptr<const Item>;
  static constexpr int64_t kItemBytes = 128;  // An item's overhead beyond its record.

  // One standby's or move's cursor in the stream. Must not outlive the stream.
  class Reader {
   public:
    Reader(const Reader&) = delete;
    ~Reader();

    // Waits for the next items, and for this reader to have acknowledged the item `awaited`.
    // Returns about `max_bytes` of items, or none if `until` comes first. Fails once the daemon has
    // stopped leading, or the reader has fallen further behind than the stream's buffer allows.
    absl::StatusOr<std::vector<ItemPtr>> Read(int64_t max_bytes, Instant until,
                                              uint64_t awaited = 0);
    void Acknowledge(uint64_t sequence);
    // Sets whether groups wait for this reader's acknowledgement. Returns the last sequence number
    // given out: once a required reader has acknowledged that, it has every released group.
    uint64_t SetRequired(bool is_required);
    // Makes Read fail.
    void Close();

    StreamPosition start() const { return start_; }
    uint64_t read_through() const;
    uint64_t acknowledged() const;
    // The age of the oldest item that this reader has not acknowledged.
    Instant::duration lag() const;

   private:
    friend class EffectStream;
    Reader(EffectStream& stream, StreamPosition after)
        : stream_(stream), start_(after), read_(after.sequence), acknowledged_(after.sequence) {}

    EffectStream& stream_;
    const StreamPosition start_;
    // Guarded by the stream's lock.
    uint64_t read_;
    uint64_t acknowledged_;
    bool is_required_ = false;
    absl::Status status_;
  };

  // `budget` and `log` must outlive the stream. `max_bytes` is the size of the buffer of items.
  EffectStream(MemoryBudget& budget, DurableLog& log, int64_t max_bytes);

  // Before Start, changes go straight to the DurableLog. After it, changes to shared state fail
  // with UNAVAILABLE unless the daemon leads. `recovered` is the data folder's position.
  void Start(const Catalog& catalog, StreamPosition recovered);

  // Makes this daemon the primary, with a new StreamPosition::history. If `waits` is false, groups
  // do not wait for the required readers; only AwaitReaders does.
  void Lead(uint64_t term, bool waits);
  // Holds new groups until StopLeading refuses them, and waits until `deadline` for the required
  // readers to get all earlier groups. If they do, this daemon can follow its successor without a
  // full copy.
  void FinishWrites(Instant deadline);
  // Fails all readers, and releases the groups that were waiting for them. Those groups are
  // applied, but must not be acknowledged to clients.
  void StopLeading();
  // While `holds` is true, a group that the journal refuses gets no answer, so that a standby can
  // take over and run it. Setting it to false gives those groups their errors.
  void HoldRefusals(bool holds);
  bool has_refusals() const;

  // Makes this daemon a standby at `position`. Container settings may then be written, but no other
  // shared state. Drops the buffered items, unless the stream is at `position` already.
  void Follow(StreamPosition position);
  // For a standby: appends an item that it has applied.
  void Adopt(ItemPtr item);
  // A standby sets this when it drops its `memory` containers, and clears it once it has the
  // primary's.
  void SetLacksMemory(bool lacks);
  bool lacks_memory() const;
  // Whether a daemon that ran up to `position` has the `memory` containers that later items build
  // on.
  bool SharesMemoryWith(const StreamPosition& position) const;

  // The position of the last group that was numbered, or of the last item that was adopted.
  StreamPosition position() const;
  // The position of the last stored group that may have been acknowledged to a client.
  StreamPosition acknowledged() const;

  // Makes the stream keep items for a while even without a reader. Call Committer::Drain next:
  // after that, no group is in flight whose record the stream has not kept.
  void ExpectReader();
  // Makes the stream keep as many items as its buffer allows, for a standby that has disconnected
  // and may be restarting.
  void ExpectReturn();
  // Opens a reader at the end of the stream. Null unless this daemon leads.
  std::unique_ptr<Reader> OpenReader();
  // Opens a reader of the items after `position`. Null unless this daemon leads and still has those
  // items. If the reading daemon `lacks_memory`, the reader may start later, skipping items that
  // changed no stored data.
  std::unique_ptr<Reader> OpenReader(const StreamPosition& position, bool lacks_memory);
  // Blocks until the required readers have every group numbered so far. UNAVAILABLE if this daemon
  // stops leading.
  absl::Status AwaitReaders();

  void Append(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
              Callback<absl::StatusOr<uint64_t>> done) override;

 private:
  enum class Role { kNone, kLeading, kFollowing };
  // A group from when it is numbered until its item is added.
  struct Numbered;
  using Release = std::function<void()>;
  struct Held {
    Release release;
    StreamPosition stored;  // The position journaled with the group, if it was journaled.
  };
  struct Refusal {
    Callback<absl::StatusOr<uint64_t>> done;
    absl::Status cause;
  };
  static constexpr uint64_t kLacksMemory = UINT64_MAX;

  void Number(absl::Span<const Change> changes, const std::shared_ptr<Numbered>& group)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Handles the journal's answer for `group`.
  void Conclude(Numbered& group, const absl::StatusOr<uint64_t>& outcome);
  // Adds the items of the concluded groups, in the order of their numbers.
  void AddConcluded() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::unique_ptr<Reader> AddReader(const StreamPosition& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool Keeps() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Add(ItemPtr item) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // The last sequence number that every required reader has acknowledged.
  uint64_t Replicated() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Runs `change` under the lock, and then releases the groups that no longer need to wait.
  void Advance(absl::FunctionRef<void()> change);

  MemoryBudget& budget_;
  DurableLog& log_;
  const int64_t max_bytes_;
  // How many bytes of items are kept when no reader needs them, so that a standby can resume after
  // a short break.
  const int64_t spare_bytes_;
  std::atomic<const Catalog*> catalog_ = nullptr;

  mutable Mutex mu_;
  std::condition_variable_any added_;
  Role role_ ABSL_GUARDED_BY(mu_) = Role::kNone;
  uint64_t history_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t term_ ABSL_GUARDED_BY(mu_) = 0;
  bool waits_ ABSL_GUARDED_BY(mu_) = true;
  bool is_finishing_ ABSL_GUARDED_BY(mu_) = false;
  bool holds_refusals_ ABSL_GUARDED_BY(mu_) = false;
  // Since this sequence number, the `memory` containers have changed only through items.
  uint64_t memory_since_ ABSL_GUARDED_BY(mu_) = kLacksMemory;
  StreamPosition before_ ABSL_GUARDED_BY(mu_);  // The position just before the first of `items_`.
  StreamPosition last_item_ ABSL_GUARDED_BY(mu_);
  StreamPosition last_numbered_ ABSL_GUARDED_BY(mu_);
  StreamPosition acknowledged_ ABSL_GUARDED_BY(mu_);
  std::deque<std::shared_ptr<Numbered>> numbered_ ABSL_GUARDED_BY(mu_);
  std::deque<ItemPtr> items_ ABSL_GUARDED_BY(mu_);
  int64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
  Reservation memory_ ABSL_GUARDED_BY(mu_);
  std::list<Reader*> readers_ ABSL_GUARDED_BY(mu_);
  Instant reader_seen_ ABSL_GUARDED_BY(mu_);
  Instant return_expected_until_ ABSL_GUARDED_BY(mu_);
  // Keyed by the sequence number that each waits for.
  std::multimap<uint64_t, Held> held_ ABSL_GUARDED_BY(mu_);
  std::vector<Refusal> refusals_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
