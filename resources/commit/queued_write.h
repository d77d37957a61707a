// The Committer's record of one submitted write. Nothing outside the Committer uses it.
#pragma once

#include <memory>
#include <utility>

#include "resources/commit/effect.h"

namespace tensoryard {

struct QueuedWrite {
  absl::Status CheckWanted() const { return tensoryard::CheckWanted(origin.cancellation.get()); }

  // Moves the write into a new object. This object keeps only the targets, and its `done` is null.
  std::shared_ptr<QueuedWrite> Detach() {
    auto moved = std::make_shared<QueuedWrite>(std::exchange(*this, {}));
    write.targets = moved->write.targets;
    return moved;
  }

  Write write;
  Origin origin;
  Callback<absl::Status> done;
  absl::Status planned;
  bool goes_alone = false;  // Whether it must be planned in a group of its own.

  Ticket ticket;
  bool has_parked = false;
  Timer::Alarm alarm;
};

}  // namespace tensoryard
