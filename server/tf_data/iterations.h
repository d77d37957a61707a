// The tf.data dispatcher's record of who is reading which dataset.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "kernels/dataset/reading.h"

namespace tensoryard {

// Tracks the tf.data service's jobs, iterations and clients. A job reads one dataset, and is shared
// by all callers that give its name. An iteration is one epoch of a job, whose elements are divided
// among its clients. A client is one TensorFlow iterator.
//
// Nothing here survives a restart: TensorFlow's clients cannot acknowledge elements, so the daemon
// cannot know which ones they have used. Unknown ids give NOT_FOUND, and more than kMaxEntries
// jobs, iterations and clients give RESOURCE_EXHAUSTED. Thread-safe.
class Iterations {
 public:
  static constexpr size_t kMaxEntries = 100'000;
  // A named job without clients is remembered for kJobMemory, so that a late client does not get
  // the elements again. A silent client is remembered for kClientMemory.
  static constexpr std::chrono::hours kJobMemory{1};
  static constexpr std::chrono::hours kClientMemory{24};

  // One epoch, which its clients share.
  struct Iteration {
    Handle dataset;  // Pinned to one incarnation, so it never names a re-created dataset.
    std::shared_ptr<Cursor> cursor;
    std::atomic<bool> is_finished = false;
    int64_t clients = 0;  // Guarded by Iterations::mu_.
  };
  using IterationPtr = std::shared_ptr<Iteration>;

  // Returns the hash slot of the dataset behind a job's or a client's id, which is in the id's low
  // bits. Real ids are at least kHashSlotCount, so none equals its own hash slot.
  static int HashSlotOf(int64_t id) { return id & (kHashSlotCount - 1); }

  explicit Iterations(DatasetEngine& engine) : engine_(engine) {}

  // Returns the id of the job called `name`, or of a new job. An existing job keeps the dataset
  // that it was opened with, and is replaced if that dataset has been deleted.
  absl::StatusOr<int64_t> OpenJob(const Handle& dataset, int sharding,
                                  const std::optional<std::string>& name);
  // Adds a client to the job's iteration number `repetition`, and returns the client's id.
  absl::StatusOr<int64_t> Join(int64_t job, int64_t repetition);
  absl::StatusOr<IterationPtr> IterationOf(int64_t client);
  void Release(int64_t client);

 private:
  struct Job {
    Handle dataset;
    int sharding = 0;
    std::optional<std::string> name;
    std::map<int64_t, IterationPtr> iterations;  // By repetition.
    int64_t clients = 0;
    Instant last_use = Now();
  };
  struct Client {
    int64_t job = 0;
    IterationPtr iteration;
    Instant last_use = Now();
  };

  // Forgets expired clients and jobs, and fails if kMaxEntries is still reached.
  absl::Status MakeRoom() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void EraseJob(int64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  DatasetEngine& engine_;
  Mutex mu_;
  std::map<int64_t, Job> jobs_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, int64_t> named_jobs_ ABSL_GUARDED_BY(mu_);
  std::map<int64_t, Client> clients_ ABSL_GUARDED_BY(mu_);
  size_t iteration_count_ ABSL_GUARDED_BY(mu_) = 0;
  Instant last_sweep_ ABSL_GUARDED_BY(mu_) = Now();
};

}  // namespace tensoryard
