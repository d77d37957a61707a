// Reading the elements of a registered dataset, alone or as one of a job's readers.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/resource.h"

namespace tensoryard::client {

struct ReadOptions {
  // Readers that name the same job divide one pass among them, and the daemon stores its progress.
  // With no job, the reader gets every element.
  std::string job = {};
  // Each epoch has its own shuffle. Once a reader asks for a later epoch, a job never returns to an
  // earlier one.
  int64_t epoch = 0;
  // How long after this process dies its unacknowledged elements go to the job's other readers.
  absl::Duration lease = absl::Seconds(30);
  CallOptions call = {};  // The timeout applies to each wait for elements.
  // An element is set aside after this many failed attempts, and 0 means never. An attempt fails
  // when its lease runs out, or when `work` returns an error other than CANCELLED.
  int64_t max_attempts = 5;
  // Whether the epoch may end with elements set aside. If not, its end is FAILED_PRECONDITION.
  bool allow_failed = false;
};

// A named job's progress through its latest epoch, in elements.
struct JobInfo {
  std::string name;
  int64_t epoch = 0;
  int64_t acknowledged = 0;
  int64_t leased = 0;
  std::optional<int64_t> length;     // The epoch's length, if it is known yet.
  std::vector<int64_t> failed = {};  // The indices of the elements that are set aside.
};

// One element of a job, which Dataset::Take has leased. Run its ops with Client::Run, or in
// Container::Transact, where `ack` is ABORTED if the lease has been lost.
struct LeasedElement {
  int64_t index = 0;  // The element's place in the epoch.
  TensorList components;
  Op ack;
  Op release;
  Op renew;
};

// A registered pipeline. Container::OpenDataset gives one.
class Dataset : public Resource {
 public:
  // Calls `work` with the components of each element. A dict's components come in the order of
  // their keys. Stops at the end of the epoch, or returns the first error of `work`. In a job, the
  // elements that `work` has finished are acknowledged, and the rest go to the other readers.
  absl::Status Read(const std::function<absl::Status(const TensorList&)>& work,
                    const ReadOptions& options = {}) const;
  // Waits for a free element of `options.job`, and leases it. OUT_OF_RANGE once every element of
  // the epoch has been acknowledged.
  absl::StatusOr<LeasedElement> Take(const ReadOptions& options) const;

  absl::StatusOr<std::vector<JobInfo>> ListJobs(const CallOptions& options = {}) const;
  // Makes the job's failed elements free again, with no attempts.
  absl::Status Requeue(const std::string& job, const CallOptions& options = {}) const;
  // Forgets the job's progress, so that a job of that name starts afresh.
  absl::Status DeleteJob(const std::string& job, const CallOptions& options = {}) const;

 private:
  friend class Container;

  class Progress;

  Dataset(std::shared_ptr<Connection> connection, Handle handle);

  absl::Status ReadWhole(const std::function<absl::Status(const TensorList&)>& work,
                         const ReadOptions& options) const;
  // Runs a DatasetJobTake, and notes how far the job has got.
  absl::StatusOr<Outputs> TakePage(Op take, const ReadOptions& options) const;

  std::shared_ptr<Progress> progress_;
};

}  // namespace tensoryard::client
