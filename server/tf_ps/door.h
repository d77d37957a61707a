// The door for TensorFlow's parameter server clients.
#pragma once

#include <memory>
#include <vector>

#include "server/rpc/service.h"
#include "server/tf_ps/dialer.h"

namespace tensoryard::tf_ps {

// Implements TensorFlow's eager, worker and master services, so that a program can use the daemon
// as a task of its cluster or as the target of a session. It owns all contexts and sessions.
// Thread-safe.
class Door {
 public:
  // `manager` and `observer` must outlive the door. `router` is null outside a cluster of daemons.
  Door(ResourceManager& manager, OpObserver& observer, Router* router,
       const Dialer::Options& options);
  ~Door();

  // Returns the services for one listener, which must be destroyed before the door.
  std::vector<std::unique_ptr<Service>> MakeServices(const Service::Params& params);

  // Closes expired contexts and sessions, and idle connections. Call at least about once a second.
  void Sweep();

  struct State;

 private:
  const std::unique_ptr<State> state_;
};

}  // namespace tensoryard::tf_ps
