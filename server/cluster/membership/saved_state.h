#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/timer.h"
#include "server/cluster/membership/state.h"

namespace tensoryard::cluster {

// The last of the cluster's states that this daemon has seen, and its copy in the data folder. It
// tells an etcd that has lost keys from one that has not, and can give them back. Thread-safe.
class SavedState {
 public:
  absl::Status Load(const std::string& data_dir);
  // Unless the folder has it already.
  absl::Status Save(bool is_last = false);

  // Takes `view` as the last state, unless it does not follow from the last.
  bool Advance(const View& view);
  // Its number is 0 if it has seen none.
  state::Version version() const;
  // What etcd is to hold in place of what it has lost.
  State Restored() const;

 private:
  mutable Mutex mu_;
  state::Saved last_ ABSL_GUARDED_BY(mu_);
  bool has_new_floors_ ABSL_GUARDED_BY(mu_) = false;
  Instant saved_at_ ABSL_GUARDED_BY(mu_);
  uint64_t changes_ ABSL_GUARDED_BY(mu_) = 0;  // Of `last_`, since the start.
  Mutex file_mu_;
  std::string path_ ABSL_GUARDED_BY(file_mu_);
  uint64_t saved_changes_ ABSL_GUARDED_BY(file_mu_) = 0;
};

}  // namespace tensoryard::cluster
