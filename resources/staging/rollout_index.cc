#include "resources/staging/rollout_index.h"

namespace tensoryard {

void RolloutIndex::Insert(const TuplePtr& tuple) {
  if (tuple->state == TupleState::kIncomplete) {
    Alike& alike = incomplete_[tuple->present()];
    ++alike.count;
    if (tuple->lease == 0) alike.free.emplace(tuple->place(), tuple);
  }
  if (tuple->state != TupleState::kReady) return;
  if (tuple->version != kNoTag) by_version_.emplace(std::pair(tuple->version, tuple->key), tuple);
  if (group_size_ == 0) return;
  TupleQueue& members = groups_[tuple->group];
  int64_t& bytes = group_bytes_[tuple->group];
  CountGroup(members, bytes, -1);
  members.emplace(tuple->place(), tuple);
  bytes += tuple->bytes();
  CountGroup(members, bytes, 1);
}

void RolloutIndex::Erase(const Tuple& tuple) {
  if (tuple.state == TupleState::kIncomplete) {
    const auto alike = incomplete_.find(tuple.present());
    alike->second.free.erase(tuple.place());
    if (--alike->second.count == 0) incomplete_.erase(alike);
  }
  if (tuple.state != TupleState::kReady) return;
  if (tuple.version != kNoTag) by_version_.erase({tuple.version, tuple.key});
  if (group_size_ == 0) return;
  TupleQueue& members = groups_[tuple.group];
  int64_t& bytes = group_bytes_[tuple.group];
  CountGroup(members, bytes, -1);
  members.erase(tuple.place());
  bytes -= tuple.bytes();
  CountGroup(members, bytes, 1);
  if (!members.empty()) return;
  groups_.erase(tuple.group);
  group_bytes_.erase(tuple.group);
}

int64_t RolloutIndex::BytesOf(int64_t group) const {
  const auto found = group_bytes_.find(group);
  return found != group_bytes_.end() ? found->second : 0;
}

const RolloutIndex::Alike& RolloutIndex::WithComponents(const ComponentSet& present) const {
  static const auto& none = *new Alike();
  const auto found = incomplete_.find(present);
  return found != incomplete_.end() ? found->second : none;
}

const TupleQueue& RolloutIndex::MembersOf(int64_t group) const {
  static const auto& none = *new TupleQueue();
  const auto found = groups_.find(group);
  return found != groups_.end() ? found->second : none;
}

void RolloutIndex::CountGroup(const TupleQueue& members, int64_t bytes, int64_t sign) {
  in_short_groups_ += sign * (std::ssize(members) % group_size_);
  if (std::ssize(members) < group_size_) {
    short_group_bytes_ += sign * bytes;
  } else if (sign > 0) {
    whole_.insert(*members.begin());
  } else {
    whole_.erase(members.begin()->first);
  }
}

}  // namespace tensoryard
