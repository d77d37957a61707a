#include "server/cluster/saved_state.h"

#include <fstream>

#include "storage/file.h"
#include "tensor/status.h"
#include "tensor/text.h"

namespace tensoryard::cluster {

int64_t SavedState::OffsetOf(const State& state) {
  // Leases that ran out have raised the revisions that clients have seen, but not the number.
  constexpr int64_t kMargin = int64_t{1} << 32;
  return state.identity.restored_from() == 0 ? 0 : state.identity.restored_from() + kMargin;
}

absl::Status SavedState::Load(const std::string& data_dir) {
  const MutexLock file_lock(file_mu_);
  const MutexLock lock(mu_);
  path_ = data_dir + "/STATE";
  if (std::ifstream file(path_, std::ios::binary); file && !last_.ParseFromIstream(&file)) {
    return Error(absl::StatusCode::kDataLoss, "%s is damaged; if etcd is sound, remove it",
                 Printable(path_));
  }
  saved_number_ = last_.number();
  return absl::OkStatus();
}

absl::Status SavedState::Save() {
  const MutexLock file_lock(file_mu_);
  state::Saved last;
  {
    const MutexLock lock(mu_);
    if (last_.number() == saved_number_) return absl::OkStatus();
    last = last_;
  }
  TY_RETURN_IF_ERROR(storage::ReplaceFile(path_, last.SerializeAsString()));
  saved_number_ = last.number();
  return absl::OkStatus();
}

bool SavedState::Advance(const State& state, int64_t written_at) {
  const int64_t number = written_at + OffsetOf(state);
  const int64_t restored_from = state.identity.restored_from();
  const MutexLock lock(mu_);
  const bool is_from_older =
      restored_from != last_.identity().restored_from() && restored_from < last_.number();
  if (number < last_.number() || is_from_older) return false;
  if (number == last_.number()) return true;
  last_.set_number(number);
  *last_.mutable_identity() = state.identity;
  *last_.mutable_shards() = {state.shards.begin(), state.shards.end()};
  *last_.mutable_slots() = state.slots;
  *last_.mutable_generation() = state.generation;
  return true;
}

int64_t SavedState::number() const {
  const MutexLock lock(mu_);
  return last_.number();
}

State SavedState::Restored() const {
  const MutexLock lock(mu_);
  State state = {.identity = last_.identity(),
                 .shards = {last_.shards().begin(), last_.shards().end()},
                 .slots = last_.slots(),
                 .generation = last_.generation()};
  state.identity.set_restored_from(last_.number());
  return state;
}

}  // namespace tensoryard::cluster
