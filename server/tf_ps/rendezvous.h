// The meeting point of TensorFlow's _Send and _Recv nodes.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "kernels/graph/function.h"
#include "resources/resource_manager.h"

namespace tensoryard::tf_ps {

// Matches each sent value with its one receiver, by step id and key. Whichever comes first is
// stored until the other arrives; no thread waits. The daemon has a single rendezvous, because a
// RecvTensor request does not name its context. Thread-safe.
class Rendezvous : public std::enable_shared_from_this<Rendezvous> {
 public:
  using Receiver = Callback<absl::StatusOr<GraphValue>>;

  explicit Rendezvous(ResourceManager& manager) : manager_(manager) {}

  // `owner` is the scope of the sender's workspace, for DropValuesOf.
  absl::Status Send(int64_t step_id, const std::string& key, uint64_t owner, GraphValue value);
  // Calls `receiver` once, outside the lock, with the value or an error. The step need not have
  // begun yet.
  void Receive(int64_t step_id, const std::string& key, const Cancellation& cancellation,
               Receiver receiver);

  // Drops the step's values, and fails its receivers with `status`.
  void EndStep(int64_t step_id, const absl::Status& status);
  void DropValuesOf(uint64_t owner);

 private:
  using Key = std::pair<int64_t, std::string>;
  // An entry for one key: either a value or a receiver, whichever came first.
  struct Meeting {
    Reservation memory;
    std::optional<GraphValue> value;
    uint64_t owner = 0;
    Receiver receiver;
    uint64_t serial = 0;
  };

  // Stores the entry `meeting` under `key`, or delivers the value if its counterpart is already
  // there. After a failure the caller still owns the value or receiver.
  absl::Status Meet(Key key, Meeting& meeting);
  void Withdraw(const Key& key, uint64_t serial);

  ResourceManager& manager_;
  std::atomic<uint64_t> serials_ = 0;
  Mutex mu_;
  std::map<Key, Meeting> meetings_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::tf_ps
