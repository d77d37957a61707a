#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/cluster/state.h"
#include "tensor/mutex.h"

namespace tensoryard::cluster {

// The last of the cluster's states that this daemon has seen, and its copy in the data folder. It
// tells an etcd that has lost keys from one that has not, and can give them back. Thread-safe.
class SavedState {
 public:
  // What the cluster adds to etcd's revisions, so that they go on rising after a restoration.
  static int64_t OffsetOf(const State& state);

  absl::Status Load(const std::string& data_dir);
  // Unless the folder has it already.
  absl::Status Save();

  // Takes a state as the last, unless it does not follow from the last. `written_at` is etcd's.
  bool Advance(const State& state, int64_t written_at);

  // 0 if it has seen none.
  int64_t number() const;
  // What etcd is to hold in place of what it has lost.
  State Restored() const;

 private:
  mutable Mutex mu_;
  state::Saved last_ ABSL_GUARDED_BY(mu_);
  Mutex file_mu_;
  std::string path_ ABSL_GUARDED_BY(file_mu_);
  int64_t saved_number_ ABSL_GUARDED_BY(file_mu_) = 0;
};

}  // namespace tensoryard::cluster
