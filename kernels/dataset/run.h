#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>

#include "absl/container/btree_map.h"
#include "kernels/dataset/program.h"

namespace tensoryard {

// One pass over a pipeline, which a thread of its own prepares ahead of its readers. Thread-safe.
//
// A pass always gives the same elements, so a run can be stopped at any time: a new one skips to
// where the readers are.
class Run {
 public:
  // It works ahead until it has this many elements, or this many bytes in two or more. At the
  // memory limit, two are enough.
  static constexpr int64_t kAheadElements = 16384;
  static constexpr int64_t kAheadBytes = 16 << 20;
  // With no reader for the first it pauses, even within an element, and for the second it stops.
  static constexpr std::chrono::seconds kPauseAfter{30};
  static constexpr std::chrono::minutes kStopAfter{10};

  struct Options {
    Pass pass;
    // It keeps only every `shards`th element, from `shard` on.
    int64_t shards = 1;
    int64_t shard = 0;
    IndexSet unwanted;
    Fingerprints files;                     // As they must still be.
    std::shared_ptr<MemoryBudget> account;  // For all that the run holds.
    std::string container;
    DatasetRoot root;
    std::function<absl::StatusOr<ProgramPtr>()> program;
    std::function<void()> wake;  // Called with no lock held.
  };

  enum class Found {
    kElement,
    kLater,
    kEnd,   // The pass has no such element.
    kGone,  // It was dropped, or the run has stopped.
  };

  explicit Run(Options options);

  // The body of its thread. It returns once the run has stopped, and then holds no memory.
  void Work(ResourceManager& manager, ThreadPool& helpers);
  void Stop();
  // Gives its memory up for others. If a reader is waiting, that gets RESOURCE_EXHAUSTED, since a
  // new run would need the same memory at once.
  void GiveWay();
  bool is_stopped() const { return is_stopped_; }
  const MemoryBudget& account() const { return *options_.account; }
  // When a reader last came, or kNever while one is waiting.
  Instant idle_since() const;
  bool Matches(const Options& options) const;

  // Copies an element, and keeps it. After kLater with `wakes`, `wake` is called when there is
  // more. A failure of the pipeline comes in place of the element that it was working on.
  absl::StatusOr<Found> Get(int64_t index, bool wakes, Element& element);
  void Drop(const IndexSet& indices);

  // Valid after kEnd.
  int64_t length() const;
  // Those that it has opened and that `known` lacks.
  Fingerprints FilesBeyond(const Fingerprints& known) const;

 private:
  struct Kept {
    Element element;
    int64_t bytes;
    Reservation memory;
  };

  absl::Status Produce(ResourceManager& manager, ThreadPool& helpers);
  absl::Status Keep(Element element, const Allocator& allocator);
  absl::Status CheckFile(const std::string& path, uint64_t fingerprint);
  absl::Status CheckNotStopped() const;
  absl::Status PauseIfUnused();
  // Waits for `is_ready`, or until it is time to stop.
  void Wait(const std::function<bool()>& is_ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool IsAheadBy(int64_t elements, int64_t bytes) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool IsAwaited() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void PassUpTo(int64_t end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Options options_;  // Its `unwanted` and `files` are guarded by mu_, and its `program` is the
                     // thread's.
  std::atomic<bool> is_stopped_ = false;
  std::atomic<bool> has_given_way_ = false;  // Though a reader was waiting.
  uint32_t steps_ = 0;                       // The thread's own.

  mutable Mutex mu_;
  std::condition_variable_any changed_;
  absl::btree_map<int64_t, std::unique_ptr<Kept>> kept_ ABSL_GUARDED_BY(mu_);
  int64_t produced_ ABSL_GUARDED_BY(mu_) = 0;
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mu_);
  // Readers have been past those below this. Only the others count as ahead.
  int64_t frontier_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t ahead_elements_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t ahead_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_watched_ ABSL_GUARDED_BY(mu_) = false;
  bool is_full_ ABSL_GUARDED_BY(mu_) = false;
  Instant last_use_ ABSL_GUARDED_BY(mu_) = Now();
};

}  // namespace tensoryard
