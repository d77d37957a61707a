#include "server/cluster/replication/floor_keeper.h"

#include "resources/durability/checkpointer.h"
#include "resources/durability/effect_stream.h"

namespace tensoryard::cluster {

state::Position ToPosition(const StreamPosition& position) {
  state::Position proto;
  proto.set_term(position.term);
  proto.set_last_write(position.last_write);
  return proto;
}

void FloorKeeper::Maintain(uint64_t term) {
  // Read in this order, so that `journal.last` is at or beyond the acknowledged write.
  const StreamPosition acknowledged = context_.store.stream()->acknowledged();
  const storage::Journal::State journal = context_.store.context().journal.state();
  if (!candidate_) candidate_ = {acknowledged, journal.last};
  if (journal.synced >= candidate_->journal_position)
    synced_ = std::exchange(candidate_, std::nullopt)->position;
  if (Now() >= due_) Put(synced_, term);
}

void FloorKeeper::Raise(uint64_t term) {
  const StreamPosition acknowledged = context_.store.stream()->acknowledged();
  if (!context_.store.context().journal.Sync().ok()) return;
  candidate_.reset();
  Put(synced_ = acknowledged, term);
}

void FloorKeeper::Put(const StreamPosition& position, uint64_t term) {
  // Compare with the floor read from etcd, not the last one written: etcd may have come back from a
  // snapshot.
  const state::Position floor = context_.directory.floor();
  if (position.term != term || (floor.term() == term && floor.last_write() >= position.last_write))
    return;
  due_ = Now() + std::chrono::seconds(1);
  context_.directory.PutFloor(ToPosition(position)).IgnoreError();
}

}  // namespace tensoryard::cluster
