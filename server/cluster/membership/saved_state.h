#pragma once

#include <string>

#include "base/mutex.h"
#include "base/timer.h"
#include "server/cluster/membership/state.h"

namespace tensoryard::cluster {

// The last cluster state that this daemon has seen, in memory and in the data folder's file STATE.
// The Directory uses it to detect that etcd has lost keys, and to restore them. Thread-safe.
class SavedState {
 public:
  absl::Status Load(const std::string& data_dir);
  // Writes the file if the state has changed. New floors alone are written at most every 10
  // seconds, or if `is_last`.
  absl::Status Save(bool is_last = false);

  // Takes `view` as the last state. Returns false, and changes nothing, if `view` does not descend
  // from the state seen before.
  bool Advance(const View& view);
  // The version of the last state. Its number is 0 if the daemon has seen none.
  state::Version version() const;
  // The state to write to an etcd that has lost its keys. It has no members.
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
