// The engine that compiles datasets and runs passes over them.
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
class RemoteRegistrar {
 public:
  struct Request {
    std::string address;
    std::string graph;
    graph::Metadata metadata;
    std::string requested_id;
    std::shared_ptr<const Cancellation> cancellation;
  };

  virtual ~RemoteRegistrar() = default;

  virtual bool IsOwnAddress(const std::string& address) const = 0;
  // PERMISSION_DENIED unless the operator has allowed `address`.
  virtual absl::Status CheckAllowed(const std::string& address) const = 0;
  // Registers the dataset at `request.address`, and gives `done` its id on that server.
  virtual void Register(Request request, Callback<absl::StatusOr<std::string>> done) = 0;
};

// Registers, runs and expires the datasets of every door.
//
// A Dataset resource only stores a graph and its jobs' progress. The engine compiles that graph
// into a CompiledPipeline, and starts a Run, with a thread of its own, for each pass that is being
// read. A topic names the readers that share a run: a job, or one reader outside any job. A dataset
// has at most one run for each topic. Compiled pipelines and runs are never stored, and are rebuilt
// when needed.
//
// Thread-safe. Register works on the helper threads; Examine and the destructor block.
class DatasetEngine {
 public:
  static constexpr size_t kMaxRuns = 1024;

  struct Registration {
    Handle name;   // If `name.name` is empty, a name is generated.
    Tensor graph;  // A string scalar.
    graph::Metadata metadata;
    bool knows_cardinality = false;
    // A draft that holds the graph's constants and the dataset's name.
    std::optional<Handle> draft;
    std::shared_ptr<const Cancellation> cancellation;
    Folders folders = Folders::All();  // The folders that the caller may read.
    Dataset::Runner runner = Dataset::Runner::kDaemon;
    // Whether a pipeline that the daemon cannot run is accepted, for TensorFlow's workers.
    bool has_workers = false;
  };

  // A dataset with a generated name is deleted once it has been unused for `expiry`. `manager` and
  // `registrar` must outlive the engine.
  DatasetEngine(ResourceManager& manager, FileRoot root, std::chrono::seconds expiry,
                RemoteRegistrar& registrar);
  // Stops every run. No call may be under way.
  ~DatasetEngine();

  // Starts the thread that deletes expired datasets. Call it once the resources have been
  // recovered.
  void StartExpiry();

  // Convert between a handle and a dataset id, which is CONTAINER/NAME or else a name in the
  // default container.
  static Handle NameOf(const std::string& id);
  static std::string IdOf(const Handle& name);
  // Returns a random name in the hash slot of the empty name, because a cluster has routed the
  // unnamed registration to that hash slot's shard.
  static std::string GenerateName(const std::string& container);

  ResourceManager& manager() const { return manager_; }
  const FileRoot& root() const { return root_; }
  RemoteRegistrar& registrar() const { return registrar_; }
  // Threads for slow work, such as compiling a graph or calling a map's function.
  ThreadPool& helpers() { return helpers_; }

  // Creates the dataset. If the name is taken, the existing dataset stays, and the call fails
  // unless both have the same content.
  void Register(Registration registration, Callback<absl::StatusOr<Handle>> done);
  // Compiles a graph and checks its stages' arguments. Returns the pipeline and its cardinality.
  // With `files`, it also checks that the files that the stages name can be read from there.
  // Blocks; building the stages fails after 30 seconds.
  absl::StatusOr<std::pair<PipelinePtr, int64_t>> Examine(absl::string_view graph,
                                                          const TensorList& constants,
                                                          const Allocator& allocator,
                                                          const Cancellation* cancellation,
                                                          const FileRoot* files = nullptr) const;

  // Frees about `bytes` of `budget` by calling Run::GiveWay on the runs within it, longest idle
  // first. Skips runs used after `idle_before`; a run that a reader waits for is taken only if
  // `idle_before` is kNever. Returns the bytes that the chosen runs hold, which their threads free
  // later.
  int64_t Reclaim(const MemoryBudget& budget, int64_t bytes, Instant idle_before);

  // RunOf, FindRun and EndRun are for the planners of writes to `dataset`. When a run has more
  // elements, it wakes the writes that are parked at its `topic`.

  // Returns the run of `topic` if it matches `options`. Otherwise replaces it with a new run, after
  // calling `complete` to fill in the remaining options. RESOURCE_EXHAUSTED if readers are waiting
  // for kMaxRuns runs already.
  absl::StatusOr<std::shared_ptr<Run>> RunOf(Dataset& dataset, const std::string& topic,
                                             Run::Options options,
                                             const std::function<void(Run::Options&)>& complete);
  // Null if `topic` has no run, or its run has stopped.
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
  // The runs that have not been stopped, in the order in which to evict them: the longest idle
  // first, and then those that readers wait for, the largest first.
  std::vector<RankedRun> RankRuns() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Stops an idle run if kMaxRuns are active. False if every run has a reader waiting.
  bool MakeRoomForRun() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  ResourceManager& manager_;
  const FileRoot root_;
  const std::chrono::seconds expiry_;
  RemoteRegistrar& registrar_;

  Mutex mu_;
  std::condition_variable_any changed_;
  std::set<Run*> runs_ ABSL_GUARDED_BY(mu_);  // The runs whose threads have not ended.
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  ThreadPool helpers_;
  std::thread expirer_;
};

}  // namespace tensoryard
