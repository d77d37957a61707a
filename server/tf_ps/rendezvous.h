#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "kernels/graph/function.h"
#include "resources/resource_manager.h"

namespace tensoryard::tf_ps {

// Where the values that steps send wait for their one receiver, or it for them. The daemon has one,
// since a receiver does not say whose context it is in. Thread-safe.
class Rendezvous : public std::enable_shared_from_this<Rendezvous> {
 public:
  using Receiver = Callback<absl::StatusOr<GraphValue>>;

  explicit Rendezvous(ResourceManager& manager) : manager_(manager) {}

  // `owner` is the sender's scope.
  absl::Status Send(int64_t step_id, const std::string& key, uint64_t owner, GraphValue value);
  // Calls `receiver` once, holding no lock. The step need not have begun.
  void Receive(int64_t step_id, const std::string& key, const Cancellation& cancellation,
               Receiver receiver);

  // Drops the step's values, and fails its receivers.
  void EndStep(int64_t step_id, const absl::Status& status);
  void DropValuesOf(uint64_t owner);

 private:
  using Key = std::pair<int64_t, std::string>;
  // It holds a value or a receiver.
  struct Slot {
    Reservation memory;
    std::optional<GraphValue> value;
    uint64_t owner = 0;
    Receiver receiver;
    uint64_t serial = 0;
  };

  // Leaves `slot` at `key`, or completes the one that is there. If it fails, `slot` is unchanged.
  absl::Status Meet(Key key, Slot& slot);
  void Withdraw(const Key& key, uint64_t serial);

  ResourceManager& manager_;
  std::atomic<uint64_t> serials_ = 0;
  Mutex mu_;
  std::map<Key, Slot> slots_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::tf_ps
