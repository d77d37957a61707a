// Finds and changes the dispatcher's records, which are stored with their datasets.
#pragma once

#include <set>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "server/tf_data/workers.h"

namespace tensoryard::tf_data {

// The records are journaled, replicated and moved as part of their datasets. This class has only
// what can be rebuilt: a list of the datasets that have records, and when each record was last
// used. It shows only the datasets that TensorFlow's callers may read. Thread-safe.
class JobStore {
 public:
  // A client is forgotten once it has been silent for kClientMemory or, if it has begun to read
  // from workers, for kReaderMemory.
  static constexpr std::chrono::hours kClientMemory{24};
  static constexpr std::chrono::minutes kReaderMemory{10};

  using Edit = std::function<absl::Status(JobBook&)>;
  // The origin of every write to the records. Like a read, it works at the memory limit.
  static Origin OriginFor(std::shared_ptr<const Cancellation> cancellation = nullptr) {
    return {.cancellation = std::move(cancellation), .share_of_spare = 1};
  }
  // The name of the hidden job that has the progress of an iteration that the daemon runs.
  static std::string HiddenJobOf(int64_t iteration);

  JobStore(const Host& host, Workers& workers) : host_(host), workers_(workers) {}

  // Starts the thread that removes unused records. Call it once the resources have been recovered.
  void StartSweeping();
  // Rebuilds the list of datasets, and has Workers remember their workers, if this daemon has begun
  // to serve other hash slots. Find and All do so too.
  void Refresh();

  // Lists `dataset`. Call it before the dataset gets its first record.
  void Add(const Dataset& dataset);
  // The dataset that has the record `id`, and a copy of the record.
  absl::StatusOr<std::pair<DatasetPtr, dispatch::Record>> Find(int64_t id);
  // Like Find, but copies the record only if `record` is given.
  absl::StatusOr<DatasetPtr> FindDataset(int64_t id, dispatch::Record* record = nullptr);
  // Adds the listed datasets to `datasets`. Fails if one of them cannot be used now.
  absl::Status All(std::vector<DatasetPtr>& datasets);

  // For a planner: runs `edit` on the dataset's records, and adds its changes to `plan`.
  absl::Status Plan(Dataset& dataset, const Edit& edit, WritePlan& plan);
  // Commits what `edit` changes. It may run more than once.
  void Submit(const DatasetPtr& dataset, Edit edit, Callback<absl::Status> done);

  void NoteUse(int64_t id);

 private:
  struct Use {
    Instant last = Now();
    bool is_noted = false;  // False while `last` is only when a sweep first saw the record.
    Instant swept = Now();
  };
  // A dataset's hash slot, tag and id.
  using Listed = std::tuple<int, int64_t, std::string>;

  static Listed ListingOf(const Dataset& dataset);
  // Adds the datasets that are listed from `first` on, for as long as `belongs` holds.
  absl::Status Collect(const Listed& first, const std::function<bool(const Listed&)>& belongs,
                       std::vector<DatasetPtr>& datasets);
  int64_t NextSerial();
  void Sweep();
  Use Visit(int64_t id, bool is_used);

  const Host& host_;
  Workers& workers_;

  Mutex mu_;
  std::optional<uint64_t> epoch_ ABSL_GUARDED_BY(mu_);
  std::set<Listed> listed_ ABSL_GUARDED_BY(mu_);
  Mutex uses_mu_;  // Planners take this one, so it is held for nothing else.
  int64_t last_serial_ ABSL_GUARDED_BY(uses_mu_) = 0;
  absl::flat_hash_map<int64_t, Use> uses_ ABSL_GUARDED_BY(uses_mu_);
  std::jthread sweeper_;
};

}  // namespace tensoryard::tf_data
