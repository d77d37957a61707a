#include "server/cluster/membership/etcd_keys.h"

#include "absl/strings/strip.h"
#include "base/text.h"
#include "server/cluster/membership/versions.h"
#include "tensor/status.h"

namespace tensoryard::cluster {
namespace {

// By default etcd takes 128 steps in a transaction, counted along any path into nested ones. So
// there is room for 64 groups of this many.
constexpr int kStepsPerGroup = 63;

bool IsSound(const state::Slots& hash_slots) {
  const auto is_shard = [&](uint32_t place) {
    return place < static_cast<uint32_t>(hash_slots.shards_size());
  };
  return (hash_slots.owners().empty() || hash_slots.owners_size() == kHashSlotCount) &&
         hash_slots.planned_size() == hash_slots.owners_size() &&
         std::ranges::all_of(hash_slots.owners(), is_shard) &&
         std::ranges::all_of(hash_slots.planned(), is_shard);
}

// Returns false if `value` is damaged. Unknown keys are ignored, since a later release may add
// some.
bool DecodeKey(absl::string_view key, const std::string& value, State& state) {
  if (key == "cluster") return state.identity.ParseFromString(value);
  if (key == "slots") return state.hash_slots.ParseFromString(value) && IsSound(state.hash_slots);
  if (key == "generation") return state.generation.ParseFromString(value);
  if (absl::ConsumePrefix(&key, "shards/")) {
    state::Shard& shard = state.shards[std::string(key)];
    const auto follows_an_earlier = [](const state::Shard::Term& term) {
      return term.start().term() < term.number();
    };
    return shard.ParseFromString(value) && !shard.in_sync().empty() &&
           std::ranges::all_of(shard.terms(), follows_an_earlier);
  }
  if (absl::ConsumePrefix(&key, "floors/"))
    return state.floors[std::string(key)].ParseFromString(value);
  if (absl::ConsumePrefix(&key, "objections/"))
    return state.objections.emplace_back().ParseFromString(value);
  if (!absl::ConsumePrefix(&key, "members/")) return true;
  state::Member member;
  if (!member.ParseFromString(value)) return false;
  state.members[member.id()] = member;
  return true;
}

std::map<std::string, std::string> EncodeKeys(const State& state, uint64_t self) {
  std::map<std::string, std::string> values = {
      {"cluster", state.identity.SerializeAsString()},
      {"slots", state.hash_slots.SerializeAsString()},
      {"generation", state.generation.SerializeAsString()}};
  for (const auto& [name, shard] : state.shards)
    values["shards/" + name] = shard.SerializeAsString();
  if (const auto own = state.members.find(self); own != state.members.end())
    values[absl::StrFormat("members/%016x", self)] = own->second.SerializeAsString();
  return values;
}

void NestIfLong(etcd::Transaction& transaction) {
  if (transaction.if_met_size() <= kStepsPerGroup) return;
  google::protobuf::RepeatedPtrField<etcd::Transaction::Step> steps;
  steps.Swap(transaction.mutable_if_met());
  etcd::Transaction* group = nullptr;
  for (etcd::Transaction::Step& step : steps) {
    if (group == nullptr || group->if_met_size() == kStepsPerGroup)
      group = transaction.add_if_met()->mutable_nested();
    *group->add_if_met() = std::move(step);
  }
}

}  // namespace

etcd::Range EtcdKeys::All() const {
  etcd::Range range;
  range.set_key(prefix_);
  range.set_end(prefix_);
  ++range.mutable_end()->back();
  return range;
}

absl::StatusOr<ViewPtr> EtcdKeys::Decode(const etcd::RangeReply& reply, int64_t revision) const {
  State state;
  int64_t written_at = 0;
  for (const etcd::Item& item : reply.items()) {
    const absl::string_view key = absl::StripPrefix(item.key(), prefix_);
    if (!DecodeKey(key, item.value(), state))
      return Error(absl::StatusCode::kDataLoss, "etcd's key %s is damaged", Quote(item.key()));
    if (key == "cluster") written_at = item.written_at();
  }
  if (state.identity.format() > kFormatVersion) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "cluster %s is in format %d; use a newer tensoryard-server", cluster_,
                 state.identity.format());
  }
  std::erase_if(state.objections, [&](const state::Objection& objection) {
    return Includes(state.identity, RevisionOf(state.identity, written_at), objection.seen());
  });
  revision = RevisionOf(state.identity, revision);
  return std::make_shared<const View>(std::move(state), revision, written_at);
}

etcd::Transaction EtcdKeys::Replace(const View& seen, const State& state, uint64_t self) const {
  etcd::Transaction transaction;
  RequireWrittenAt(seen.written_at, transaction);
  std::map<std::string, std::string> before = EncodeKeys(seen, self);
  for (const auto& [key, value] : EncodeKeys(state, self)) {
    if (const auto old = before.extract(key); old && old.mapped() == value) continue;
    const int64_t lease = key.starts_with("members/") ? state.members.at(self).session() : 0;
    *transaction.add_if_met() = Put(key, value, lease).if_met(0);
  }
  for (const auto& [shard, floor] : seen.floors) {
    if (!state.shards.contains(shard)) before["floors/" + shard];
  }
  for (const auto& [key, value] : before)
    transaction.add_if_met()->mutable_erase()->set_key(prefix_ + key);
  NestIfLong(transaction);
  *transaction.add_if_met()->mutable_read() = All();
  *transaction.add_otherwise()->mutable_read() = All();
  return transaction;
}

etcd::Transaction EtcdKeys::PutFloor(const std::string& shard, const state::Position& floor) const {
  return Put("floors/" + shard, floor.SerializeAsString(), 0);
}

etcd::Transaction EtcdKeys::PutObjection(uint64_t member, const state::Objection& objection,
                                         int64_t lease) const {
  return Put(absl::StrFormat("objections/%016x", member), objection.SerializeAsString(), lease);
}

etcd::Transaction EtcdKeys::Probe() const {
  etcd::Transaction transaction = Put("probe", "", 0);
  RequireWrittenAt(-1, transaction);
  return transaction;
}

etcd::Transaction EtcdKeys::Put(const std::string& key, const std::string& value,
                                int64_t lease) const {
  etcd::Transaction transaction;
  etcd::Transaction::Put& put = *transaction.add_if_met()->mutable_put();
  put.set_key(prefix_ + key);
  put.set_value(value);
  put.set_lease(lease);
  return transaction;
}

void EtcdKeys::RequireWrittenAt(int64_t revision, etcd::Transaction& transaction) const {
  etcd::Transaction::Condition& condition = *transaction.add_conditions();
  condition.set_target(etcd::Transaction::Condition::WRITTEN_AT);
  condition.set_key(prefix_ + "cluster");
  condition.set_written_at(revision);
}

}  // namespace tensoryard::cluster
