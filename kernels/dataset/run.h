// Produces a dataset's elements ahead of its readers.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>

#include "absl/container/btree_map.h"
#include "kernels/dataset/compiled_pipeline.h"

namespace tensoryard {

// One pass over a pipeline. A thread of its own produces elements into a buffer, numbered from 0.
// Readers copy them with Get, which never waits for the pipeline, and free them with Drop.
// Thread-safe.
//
// A pass always gives the same elements, so a run can be stopped at any time: a new one goes to
// where the readers are, by Stage::resume or else by recomputing the pass up to there.
class Run {
 public:
  // The run works ahead of its readers until it has kAheadElements elements, or kAheadBytes in at
  // least two elements. At the memory limit it stays only two elements ahead.
  static constexpr int64_t kAheadElements = 16384;
  static constexpr int64_t kAheadBytes = 16 << 20;
  // Without a reader, the run pauses after kPauseAfter, even within an element, and stops after
  // kStopAfter.
  static constexpr std::chrono::seconds kPauseAfter{30};
  static constexpr std::chrono::minutes kStopAfter{10};

  struct Options {
    Pass pass;
    // The run keeps only every `shards`th element, starting at index `shard`.
    int64_t shards = 1;
    int64_t shard = 0;
    IndexSet unwanted;   // Elements to discard as soon as they are produced.
    Fingerprints files;  // Files read earlier in the epoch, which must be unchanged.
    std::shared_ptr<MemoryBudget> account;  // The budget for all memory that the run holds.
    std::string container;
    FileRoot root;
    std::function<absl::StatusOr<PipelinePtr>()> pipeline;
    std::function<void()> wake;  // Wakes parked readers. Called with no lock held.
  };

  enum class Found {
    kElement,
    kLater,  // The element has not been produced yet.
    kEnd,    // The pass has no such element.
    kGone,   // The element was dropped, or the run has stopped.
  };

  explicit Run(Options options);

  // The body of the run's thread. Returns once the run has stopped and has freed its elements.
  void Work(ResourceManager& manager, ThreadPool& helpers);
  void Stop();
  // Ends the run to free its memory. A reader that is waiting gets RESOURCE_EXHAUSTED, since a new
  // run would need the same memory at once.
  void GiveWay();
  bool is_stopped() const { return is_stopped_; }
  const MemoryBudget& account() const { return *options_.account; }
  // When a reader last came, or kNever while one is waiting.
  Instant idle_since() const;
  bool Matches(const Options& options) const;

  // Copies element `index` to `element`; the run keeps it until Drop. If the result is kLater and
  // `wakes` is set, Options::wake is called after the next element, or when the pass ends. If the
  // pipeline has failed, its error takes the place of the element that it was working on.
  absl::StatusOr<Found> Get(int64_t index, bool wakes, Element& element);
  void Drop(const IndexSet& indices);

  // The number of elements in the pass. Valid once Get has returned kEnd.
  int64_t length() const;
  // The fingerprints of the files that the run has opened and that `known` lacks.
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

  // `unwanted` and `files` are guarded by mu_. Only the run's thread uses `pipeline`. The other
  // members never change.
  Options options_;
  std::atomic<bool> is_stopped_ = false;
  std::atomic<bool> has_given_way_ = false;  // GiveWay was called while a reader was waiting.
  uint32_t steps_ = 0;                       // Used only by the run's thread.

  mutable Mutex mu_;
  std::condition_variable_any changed_;
  absl::btree_map<int64_t, std::unique_ptr<Kept>> kept_ ABSL_GUARDED_BY(mu_);
  int64_t produced_ ABSL_GUARDED_BY(mu_) = 0;
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mu_);
  // Readers have passed the indices below this. Only later elements count as being ahead.
  int64_t frontier_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t ahead_elements_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t ahead_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_watched_ ABSL_GUARDED_BY(mu_) = false;
  bool is_full_ ABSL_GUARDED_BY(mu_) = false;
  Instant last_use_ ABSL_GUARDED_BY(mu_) = Now();
};

}  // namespace tensoryard
