#include "server/tf_ps/rendezvous.h"

#include <vector>

#include "base/text.h"

namespace tensoryard::tf_ps {

absl::Status Rendezvous::Meet(Key key, Meeting& meeting) {
  constexpr int64_t kMeetingBytes = 1024;
  const int64_t bytes = kMeetingBytes + 2 * key.second.size();
  TY_ASSIGN_OR_RETURN(meeting.memory, manager_.budget().Reserve(bytes, meeting.value ? 0.75 : 1));
  Meeting other;
  {
    const MutexLock lock(mu_);
    const auto [place, is_first] = meetings_.try_emplace(std::move(key));
    if (is_first) {
      place->second = std::move(meeting);
      return absl::OkStatus();
    }
    if (place->second.value.has_value() == meeting.value.has_value()) {
      return Invalid("%s is already being %s in this step", Quote(place->first.second),
                     meeting.value ? "sent" : "received");
    }
    other = std::move(meetings_.extract(place).mapped());
  }
  if (meeting.value) std::swap(meeting, other);
  meeting.receiver(*std::exchange(other.value, std::nullopt));
  return absl::OkStatus();
}

absl::Status Rendezvous::Send(int64_t step_id, const std::string& key, uint64_t owner,
                              GraphValue value) {
  Meeting meeting = {.value = std::move(value), .owner = owner};
  return Meet({step_id, key}, meeting);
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
  Meeting meeting = {.receiver = std::move(receiver), .serial = serial};
  if (const absl::Status status = Meet({step_id, key}, meeting); !status.ok())
    return meeting.receiver(status);
  if (!cancellation.Check().ok()) withdraw();
}

void Rendezvous::Withdraw(const Key& key, uint64_t serial) {
  Receiver receiver;
  {
    const MutexLock lock(mu_);
    const auto found = meetings_.find(key);
    if (found == meetings_.end() || found->second.serial != serial) return;
    receiver = std::move(meetings_.extract(found).mapped().receiver);
  }
  receiver(absl::CancelledError("the wait for a tensor was cancelled"));
}

void Rendezvous::EndStep(int64_t step_id, const absl::Status& status) {
  std::vector<Meeting> ended;
  {
    const MutexLock lock(mu_);
    auto next = meetings_.lower_bound({step_id, ""});
    while (next != meetings_.end() && next->first.first == step_id)
      ended.push_back(std::move(meetings_.extract(next++).mapped()));
  }
  for (const Meeting& meeting : ended) {
    if (!meeting.value) meeting.receiver(status);
  }
}

void Rendezvous::DropValuesOf(uint64_t owner) {
  const MutexLock lock(mu_);
  std::erase_if(meetings_, [owner](const auto& entry) { return entry.second.owner == owner; });
}

}  // namespace tensoryard::tf_ps
