#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "kernels/dataset/run.h"
#include "resources/dataset/dataset.h"

namespace tensoryard {

using DatasetPtr = std::shared_ptr<Dataset>;

// Registers datasets at other servers. Thread-safe.
class Dialer {
 public:
  struct Request {
    std::string address;
    std::string graph;
    graph::Metadata metadata;
    std::string requested_id;
    std::shared_ptr<const Cancellation> cancellation;
  };

  virtual ~Dialer() = default;

  virtual bool IsOwnAddress(const std::string& address) const = 0;
  // PERMISSION_DENIED unless the operator has listed it.
  virtual absl::Status CheckAllowed(const std::string& address) const = 0;
  // `done` gets the dataset's id there.
  virtual void Register(Request request, Callback<absl::StatusOr<std::string>> done) = 0;
};

// Registers, runs and expires the datasets of every door. Thread-safe.
class DatasetEngine {
 public:
  static constexpr size_t kMaxRuns = 1024;

  struct Registration {
    Handle name;   // Without a name, it gets a generated one.
    Tensor graph;  // A string scalar.
    graph::Metadata metadata;
    bool knows_cardinality = false;
    std::optional<Handle> draft;  // Holds its constants, and has its name.
    std::shared_ptr<const Cancellation> cancellation;
    Folders folders = Folders::All();  // That the caller may read.
  };

  // A dataset with a generated name goes once it has not been used for `expiry`. The references
  // must outlive the engine.
  DatasetEngine(ResourceManager& manager, DatasetRoot root, std::chrono::seconds expiry,
                Dialer& dialer);
  // Stops every run. No call may be under way.
  ~DatasetEngine();

  // For when the resources have been recovered.
  void StartExpiry();

  // The name that a dataset id spells: CONTAINER/NAME, or else a name in the default container.
  static Handle NameOf(const std::string& id);
  static std::string IdOf(const Handle& name);
  // It is in the slot of the empty name, to which a cluster has sent the registration.
  static std::string GenerateName(const std::string& container);

  ResourceManager& manager() const { return manager_; }
  Dialer& dialer() const { return dialer_; }
  // For work that takes as long as a graph is large.
  ThreadPool& helpers() { return helpers_; }

  // If the name is taken, that dataset stays, and this fails unless it has the same content.
  void Register(Registration registration, Callback<absl::StatusOr<Handle>> done);
  // Compiles a graph and checks its stages' arguments. It may take long.
  absl::StatusOr<std::pair<ProgramPtr, int64_t>> Examine(absl::string_view graph,
                                                         const TensorList& constants,
                                                         const Allocator& allocator,
                                                         const Cancellation* cancellation) const;

  // Has runs within the budget that is short give way, those that have been idle for longest first,
  // until they come to `bytes`. It takes none that has been used after `idle_before`, and one
  // that a reader waits for only if that is kNever. Gives what they hold, which their threads then
  // free.
  int64_t Reclaim(const MemoryBudget& budget, int64_t bytes, Instant idle_before);

  // The three below are for the planners of `dataset`, whose waiters at `topic` the run wakes.

  // The run of that topic if it matches `options`, or else a new one in its place, for which
  // `complete` fills in the rest of them.
  absl::StatusOr<std::shared_ptr<Run>> RunOf(Dataset& dataset, const std::string& topic,
                                             Run::Options options,
                                             const std::function<void(Run::Options&)>& complete);
  // Null if there is none.
  std::shared_ptr<Run> FindRun(Dataset& dataset, const std::string& topic);
  void EndRun(Dataset& dataset, const std::string& topic);

 private:
  struct RankedRun {
    Run* run;
    Instant idle_since;
    int64_t bytes;
  };

  absl::Status Publish(Registration& registration, const Callback<absl::StatusOr<Handle>>& done);
  void Expire();
  // Those that have not been stopped, in the order in which they give way: the longest idle first,
  // and of those that readers wait for, the largest.
  std::vector<RankedRun> RankRuns() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Stops an idle run if kMaxRuns are going. False if every one has a reader waiting.
  bool MakeRoomForRun() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  ResourceManager& manager_;
  const DatasetRoot root_;
  const std::chrono::seconds expiry_;
  Dialer& dialer_;

  Mutex mu_;
  std::condition_variable_any changed_;
  std::set<Run*> runs_ ABSL_GUARDED_BY(mu_);  // Whose threads have not ended.
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  ThreadPool helpers_;
  std::thread expirer_;
};

}  // namespace tensoryard
