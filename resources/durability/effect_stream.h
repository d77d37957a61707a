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

// The log of a daemon in a cluster. Thread-safe.
//
// It numbers each group of changes as it hands the group to the journal, and the journal stores
// that position with it. So a folder always holds a prefix of the stream, and knows which. Once the
// journal has answered, the group's record becomes an *item*, which standbys and moves read. The
// group is held back from being applied until the *required* readers have acknowledged its item.
//
// A folder does not hold the `memory` containers. A daemon that has restarted therefore *lacks
// memory* until it has been sent those, or has begun to lead without them.
class EffectStream final : public EffectLog {
 public:
  struct Item {
    StreamPosition position;
    std::string record;
    Instant added = Now();
  };
  using ItemPtr = std::shared_ptr<const Item>;

  // Must not outlive the stream.
  class Reader {
   public:
    Reader(const Reader&) = delete;
    ~Reader();

    // The next items, of about `max_bytes`. None if `until` comes first. Fails once the daemon has
    // stopped leading, or the reader has fallen further behind than the stream may hold.
    absl::StatusOr<std::vector<ItemPtr>> Read(int64_t max_bytes, Instant until);
    void Acknowledge(uint64_t sequence);
    // Whether groups wait for it. Each that is let go from now on is one that it has, once it has
    // acknowledged the number that this gives.
    uint64_t SetRequired(bool is_required);
    // Makes Read fail.
    void Close();

    StreamPosition start() const { return start_; }
    uint64_t read_through() const;
    uint64_t acknowledged() const;
    // The age of the oldest item that it has not acknowledged.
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

  // The references must outlive it.
  EffectStream(MemoryBudget& budget, DurableLog& log, int64_t max_bytes);

  // Until this, changes pass to the journal as they are. From then on, changes to shared state are
  // UNAVAILABLE unless it leads. `recovered` is what the data folder holds.
  void Start(const Catalog& catalog, StreamPosition recovered);

  // Begins a new history. Unless it `waits`, only AwaitReaders does.
  void Lead(uint64_t term, bool waits);
  // Keeps new groups waiting for StopLeading, and gives the required readers until `deadline` to
  // get all earlier ones. If they do, this daemon can follow its successor without a copy.
  void FinishWrites(Instant deadline);
  // Lets go of the groups that wait. They are applied, but must not be acknowledged.
  void StopLeading();
  // While this is on, a group that the journal refuses gets no answer, so that a standby can take
  // over and run it. Turning it off gives those groups their errors.
  void HoldRefusals(bool holds);
  bool has_refusals() const;

  // For a standby, whose settings may then change. Nothing else may write. It drops the items that
  // it has, unless it is at `position` already.
  void Follow(StreamPosition position);
  // An item that the standby has applied.
  void Adopt(ItemPtr item);
  // For a standby that drops its `memory` containers, and for when it has the primary's.
  void SetLacksMemory(bool lacks);
  bool lacks_memory() const;
  // Whether a daemon that ran up to `position` has the `memory` containers that the items build on.
  bool SharesMemoryWith(const StreamPosition& position) const;

  // Of the last group that has been numbered, or the last item that has been adopted.
  StreamPosition position() const;
  // Of the last stored group that a client may have been told is done.
  StreamPosition acknowledged() const;

  // Has the stream keep its items for a while, even if nobody reads. For before Committer::Drain,
  // after which no group can be on its way without a record.
  void ExpectReader();
  // Has it keep as many items as it may, for a standby that has gone and may be restarting.
  void ExpectReturn();
  // Reads what comes next. Null unless it leads.
  std::unique_ptr<Reader> OpenReader();
  // Reads what comes after `position`, and is null if that is not here. For a daemon that
  // `lacks_memory` it may start later, past items that stored nothing.
  std::unique_ptr<Reader> OpenReader(const StreamPosition& position, bool lacks_memory);
  // Waits until the required readers have all that there is now.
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
    StreamPosition stored;  // What the journal has stored with the group, if anything.
  };
  struct Refusal {
    Callback<absl::StatusOr<uint64_t>> done;
    absl::Status cause;
  };
  static constexpr uint64_t kLacksMemory = UINT64_MAX;

  void Number(absl::Span<const Change> changes, const std::shared_ptr<Numbered>& group)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Takes the journal's answer.
  void Conclude(Numbered& group, const absl::StatusOr<uint64_t>& outcome);
  // Adds the items of the concluded groups, in the order of their numbers.
  void AddConcluded() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::unique_ptr<Reader> AddReader(const StreamPosition& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool Keeps() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Add(ItemPtr item) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // The last number that every required reader has.
  uint64_t Replicated() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Runs `change` under the lock, and then lets go of the groups that need wait no longer.
  void Advance(absl::FunctionRef<void()> change);

  MemoryBudget& budget_;
  DurableLog& log_;
  const int64_t max_bytes_;
  // What it keeps beyond its readers' needs, so that a standby can go on after a short break.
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
  // The `memory` containers have been as they are, but for the items, since this number.
  uint64_t memory_since_ ABSL_GUARDED_BY(mu_) = kLacksMemory;
  StreamPosition before_ ABSL_GUARDED_BY(mu_);  // The first item.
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
  std::multimap<uint64_t, Held> held_ ABSL_GUARDED_BY(mu_);  // By the number that each waits for.
  std::vector<Refusal> refusals_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
