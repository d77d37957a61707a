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
#include "resources/effect.h"

namespace tensoryard {

// Two daemons that are at the same position hold the same state.
struct StreamPosition {
  uint64_t history = 0;  // Random, and new each time that a daemon starts to lead. 0 is nowhere.
  uint64_t sequence = 0;
  bool operator==(const StreamPosition&) const = default;
};

// The log of a daemon in a cluster. It numbers each group's record once the journal has taken it,
// keeps it for standbys and moves to read, and holds the group back until the required readers have
// it. Thread-safe.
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
  EffectStream(MemoryBudget& budget, EffectLog& journal, int64_t max_bytes);

  // Until this, changes pass to the journal as they are. From then on, changes to shared state are
  // UNAVAILABLE unless it leads.
  void Start(const Catalog& catalog);

  // Begins a new history. Unless it `waits`, only AwaitReaders does.
  void Lead(bool waits);
  // Lets go of the groups that wait. They are applied, but must not be acknowledged.
  void StopLeading();

  // For a standby, whose settings may then change. Nothing else may write.
  void Follow(StreamPosition position);
  // An item that the standby has applied.
  void Adopt(ItemPtr item);

  StreamPosition position() const;
  // Has the stream keep its items for a while, even if nobody reads. For before Committer::Drain,
  // after which no group can be on its way without a record.
  void ExpectReader();
  // Null if the items after that position are not here. Without one, it reads what comes next.
  std::unique_ptr<Reader> OpenReader(std::optional<StreamPosition> after);
  // Waits until the required readers have all that there is now.
  absl::Status AwaitReaders();

  void Append(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
              Callback<absl::StatusOr<uint64_t>> done) override;

 private:
  enum class Role { kNone, kLeading, kFollowing };
  using Release = std::function<void()>;

  bool Keeps() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Add(ItemPtr item) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // The last number that every required reader has.
  uint64_t Replicated() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Runs `change` under the lock, and then lets go of the groups that need wait no longer.
  void Advance(absl::FunctionRef<void()> change);

  MemoryBudget& budget_;
  EffectLog& journal_;
  const int64_t max_bytes_;
  // What it keeps beyond its readers' needs, so that a standby can go on after a short break.
  const int64_t spare_bytes_;
  std::atomic<const Catalog*> catalog_ = nullptr;

  mutable Mutex mu_;
  std::condition_variable_any added_;
  Role role_ ABSL_GUARDED_BY(mu_) = Role::kNone;
  uint64_t history_ ABSL_GUARDED_BY(mu_) = 0;
  bool waits_ ABSL_GUARDED_BY(mu_) = true;
  StreamPosition before_ ABSL_GUARDED_BY(mu_);  // The first item.
  StreamPosition last_ ABSL_GUARDED_BY(mu_);
  std::deque<ItemPtr> items_ ABSL_GUARDED_BY(mu_);
  int64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
  Reservation memory_ ABSL_GUARDED_BY(mu_);
  std::list<Reader*> readers_ ABSL_GUARDED_BY(mu_);
  Instant reader_seen_ ABSL_GUARDED_BY(mu_);
  std::multimap<uint64_t, Release> held_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
