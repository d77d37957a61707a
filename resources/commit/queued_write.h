// Private to the Committer.
#pragma once

#include <memory>
#include <utility>

#include "resources/commit/effect.h"

namespace tensoryard {

struct QueuedWrite {
  absl::Status CheckWanted() const { return tensoryard::CheckWanted(origin.cancellation.get()); }

  // Moves the write into a new object. This one keeps its targets, and has nobody to answer.
  std::shared_ptr<QueuedWrite> Detach() {
    auto moved = std::make_shared<QueuedWrite>(std::exchange(*this, {}));
    write.targets = moved->write.targets;
    return moved;
  }

  Write write;
  Origin origin;
  Callback<absl::Status> done;
  absl::Status planned;
  bool goes_alone = false;  // In a group of its own.

  Ticket ticket;
  bool has_parked = false;
  Timer::Alarm alarm;
};

}  // namespace tensoryard
