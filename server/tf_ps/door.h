#pragma once

#include <memory>
#include <vector>

#include "server/rpc/service.h"
#include "server/tf_ps/dialer.h"

namespace tensoryard::tf_ps {

// Lets TensorFlow's programs use the daemon as a task of their cluster, or as the target of a
// session. Thread-safe.
class Door {
 public:
  // The references must outlive it. `router` is null outside a cluster of daemons.
  Door(ResourceManager& manager, OpObserver& observer, Router* router,
       const Dialer::Options& options);
  ~Door();

  // For one listener, which must go before the door does.
  std::vector<std::unique_ptr<Service>> MakeServices(const Service::Params& params);

  // Frees what clients have left behind. For every second or so.
  void Sweep();

  struct State;

 private:
  const std::unique_ptr<State> state_;
};

}  // namespace tensoryard::tf_ps
