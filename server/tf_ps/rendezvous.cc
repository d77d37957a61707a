#include "server/tf_ps/rendezvous.h"

#include <vector>

#include "base/text.h"

namespace tensoryard::tf_ps {

absl::Status Rendezvous::Meet(Key key, Slot& slot) {
  constexpr int64_t kSlotBytes = 1024;
  TY_ASSIGN_OR_RETURN(slot.memory, manager_.budget().Reserve(kSlotBytes + 2 * key.second.size(),
                                                             slot.value ? 0.75 : 1));
  Slot other;
  {
    const MutexLock lock(mu_);
    const auto [place, is_first] = slots_.try_emplace(std::move(key));
    if (is_first) {
      place->second = std::move(slot);
      return absl::OkStatus();
    }
    if (place->second.value.has_value() == slot.value.has_value()) {
      return Invalid("%s is already being %s in this step", Quote(place->first.second),
                     slot.value ? "sent" : "received");
    }
    other = std::move(slots_.extract(place).mapped());
  }
  if (slot.value) std::swap(slot, other);
  slot.receiver(*std::exchange(other.value, std::nullopt));
  return absl::OkStatus();
}

absl::Status Rendezvous::Send(int64_t step_id, const std::string& key, uint64_t owner,
                              GraphValue value) {
  Slot slot = {.value = std::move(value), .owner = owner};
  return Meet({step_id, key}, slot);
}

void Rendezvous::Receive(int64_t step_id, const std::string& key, const Cancellation& cancellation,
                         Receiver receiver) {
  const uint64_t serial = ++serials_;
  const auto withdraw = [weak = weak_from_this(), &pool = manager_.pool(),
                         place = Key(step_id, key), serial] {
    pool.Schedule([=] {
      if (const auto self = weak.lock()) self->Withdraw(place, serial);
    });
  };
  cancellation.Watch(withdraw);
  Slot slot = {.receiver = std::move(receiver), .serial = serial};
  if (const absl::Status status = Meet({step_id, key}, slot); !status.ok())
    return slot.receiver(status);
  if (!cancellation.Check().ok()) withdraw();
}

void Rendezvous::Withdraw(const Key& key, uint64_t serial) {
  Receiver receiver;
  {
    const MutexLock lock(mu_);
    const auto found = slots_.find(key);
    if (found == slots_.end() || found->second.serial != serial) return;
    receiver = std::move(slots_.extract(found).mapped().receiver);
  }
  receiver(absl::CancelledError("the wait for a tensor was cancelled"));
}

void Rendezvous::EndStep(int64_t step_id, const absl::Status& status) {
  std::vector<Slot> ended;
  {
    const MutexLock lock(mu_);
    auto next = slots_.lower_bound({step_id, ""});
    while (next != slots_.end() && next->first.first == step_id)
      ended.push_back(std::move(slots_.extract(next++).mapped()));
  }
  for (const Slot& slot : ended) {
    if (!slot.value) slot.receiver(status);
  }
}

void Rendezvous::DropValuesOf(uint64_t owner) {
  const MutexLock lock(mu_);
  std::erase_if(slots_, [owner](const auto& entry) { return entry.second.owner == owner; });
}

}  // namespace tensoryard::tf_ps
