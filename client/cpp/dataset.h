#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/resource.h"

namespace tensoryard::client {

struct ReadOptions {
  // Readers that name one job share a pass, whose position the daemon stores. Without one, a reader
  // gets every element.
  std::string job = {};
  // Each has its own shuffle. A job leaves its epoch for good once a later one is asked for.
  int64_t epoch = 0;
  // How long after this process's death its elements go to the job's other readers.
  absl::Duration lease = absl::Seconds(30);
  CallOptions call = {};  // Its timeout is for each wait.
};

// A named job's progress through its latest epoch, in elements.
struct JobInfo {
  std::string name;
  int64_t epoch = 0;
  int64_t acknowledged = 0;
  int64_t leased = 0;
  std::optional<int64_t> length;  // Once the epoch's end has been seen.
};

// A registered pipeline. Container::OpenDataset gives one.
class Dataset : public Resource {
 public:
  // Passes each element's components to `work`, a dict's in the order of their keys. It stops at
  // the end of the epoch, or with the first error of `work`. In a job, the elements that `work` has
  // done are acknowledged, and the rest go to the other readers.
  absl::Status Read(const std::function<absl::Status(const TensorList&)>& work,
                    const ReadOptions& options = {}) const;

  absl::StatusOr<std::vector<JobInfo>> ListJobs(const CallOptions& options = {}) const;
  // Forgets its progress, so that the name starts afresh.
  absl::Status DeleteJob(const std::string& job, const CallOptions& options = {}) const;

 private:
  friend class Container;

  Dataset(std::shared_ptr<Connection> connection, Handle handle)
      : Resource(std::move(connection), std::move(handle)) {}

  absl::Status ReadWhole(const std::function<absl::Status(const TensorList&)>& work,
                         const ReadOptions& options) const;
};

}  // namespace tensoryard::client
