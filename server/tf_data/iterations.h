#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "kernels/dataset/reading.h"

namespace tensoryard {

// The jobs of TensorFlow's clients, and their iterations. None is stored: such a client cannot
// acknowledge, so there is no telling what it has used. Thread-safe.
class Iterations {
 public:
  static constexpr size_t kMaxEntries = 100'000;
  // A named job is remembered this long after its last call, so that a latecomer gets no element
  // twice.
  static constexpr std::chrono::hours kJobMemory{1};
  static constexpr std::chrono::hours kClientMemory{24};

  // One epoch, which its clients share.
  struct Iteration {
    Handle dataset;  // Pinned.
    std::shared_ptr<Cursor> cursor;
    std::atomic<bool> is_finished = false;
    int64_t clients = 0;  // Guarded by the lock of Iterations.
  };
  using IterationPtr = std::shared_ptr<Iteration>;

  // Each id of a job or a client tells its dataset's slot, and is above all slots.
  static int SlotOf(int64_t id) { return id & (kHashSlotCount - 1); }

  explicit Iterations(DatasetEngine& engine) : engine_(engine) {}

  // Callers with one `name` share a job, whose first dataset stands for as long as it exists.
  absl::StatusOr<int64_t> OpenJob(const Handle& dataset, int sharding,
                                  const std::optional<std::string>& name);
  // Gives a new client's id.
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

  // Forgets what has expired, and fails if there is no room for more.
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
