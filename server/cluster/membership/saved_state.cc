#include "server/cluster/membership/saved_state.h"

#include <fstream>

#include "base/text.h"
#include "server/cluster/membership/succession.h"
#include "server/cluster/membership/versions.h"
#include "storage/file.h"
#include "tensor/status.h"

namespace tensoryard::cluster {

absl::Status SavedState::Load(const std::string& data_dir) {
  const MutexLock file_lock(file_mu_);
  const MutexLock lock(mu_);
  path_ = data_dir + "/STATE";
  if (std::ifstream file(path_, std::ios::binary); file && !last_.ParseFromIstream(&file)) {
    return Error(absl::StatusCode::kDataLoss, "%s is damaged; if etcd is sound, remove it",
                 Printable(path_));
  }
  return absl::OkStatus();
}

absl::Status SavedState::Save(bool is_last) {
  const MutexLock file_lock(file_mu_);
  state::Saved last;
  uint64_t changes = 0;
  {
    const MutexLock lock(mu_);
    // Floors change every second, which is too often to sync a file for.
    constexpr std::chrono::seconds kFloorsPeriod(10);
    const bool are_floors_due = has_new_floors_ && (is_last || Now() > saved_at_ + kFloorsPeriod);
    if (changes_ == saved_changes_ && !are_floors_due) return absl::OkStatus();
    has_new_floors_ = false;
    saved_at_ = Now();
    changes = changes_;
    last = last_;
  }
  TY_RETURN_IF_ERROR(storage::ReplaceFile(path_, last.SerializeAsString()));
  saved_changes_ = changes;
  return absl::OkStatus();
}

bool SavedState::Advance(const View& view) {
  const int64_t revision = RevisionOf(view.identity, view.written_at);
  const MutexLock lock(mu_);
  const state::Version last = VersionOf(last_.identity(), last_.revision());
  if (!Includes(view.identity, revision, last)) return false;
  for (const auto& [shard, floor] : view.floors) {
    state::Position& own = (*last_.mutable_floors())[shard];
    if (PlaceOf(floor) <= PlaceOf(own)) continue;
    own = floor;
    has_new_floors_ = true;
  }
  if (revision == last_.revision() && VersionOf(view.identity, revision).number() == last.number())
    return true;
  ++changes_;
  last_.set_revision(revision);
  *last_.mutable_identity() = view.identity;
  *last_.mutable_shards() = {view.shards.begin(), view.shards.end()};
  *last_.mutable_slots() = view.hash_slots;
  *last_.mutable_generation() = view.generation;
  return true;
}

state::Version SavedState::version() const {
  const MutexLock lock(mu_);
  return VersionOf(last_.identity(), last_.revision());
}

State SavedState::Restored() const {
  const MutexLock lock(mu_);
  State state = {.identity = last_.identity(),
                 .shards = {last_.shards().begin(), last_.shards().end()},
                 .hash_slots = last_.slots(),
                 .generation = last_.generation()};
  for (const auto& [shard, floor] : last_.floors()) {
    if (state.shards.contains(shard)) RaiseFloor(state, shard, floor);
  }
  state.identity.set_restored_from(last_.revision());
  return state;
}

}  // namespace tensoryard::cluster
