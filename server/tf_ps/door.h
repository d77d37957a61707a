// The door for TensorFlow's parameter server clients.
#pragma once

#include <memory>
#include <vector>

#include "kernels/executor.h"
#include "server/rpc/dialer.h"
#include "server/rpc/service.h"

namespace tensoryard::tf_ps {

// Implements TensorFlow's eager, worker and master services, so that a program can use the daemon
// as a task of its cluster or as the target of a session. It owns all contexts and sessions.
// Thread-safe.
class Door {
 public:
  // The objects must outlive the door.
  struct Params {
    ResourceManager& manager;
    OpObserver& observer;
    Dialer& dialer;
    int64_t max_message_bytes;
    Router* router;  // Null outside a cluster of daemons.
    DatasetEngine& datasets;
    const FileRoot& checkpoint_root;
  };

  explicit Door(const Params& params);
  ~Door();

  // Returns the services for one listener, which must be destroyed before the door.
  std::vector<std::unique_ptr<Service>> MakeServices(const Service::Params& params);

  // Closes expired contexts and sessions. Call at least about once a second.
  void Sweep();

  struct State;

 private:
  const std::unique_ptr<State> state_;
};

}  // namespace tensoryard::tf_ps
