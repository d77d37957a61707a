#pragma once

#include <cstdint>

#include "kernels/router.h"
#include "resources/resource_manager.h"
#include "server/access/gate.h"
#include "server/rpc/open_calls.h"

namespace tensoryard {

// What every call of the native door works with. All of it must outlive the door's server.
struct Backend {
  ResourceManager& manager;
  DatasetEngine& datasets;
  const Gate& gate;
  Activity& activity;
  OpenCalls& calls;
  int64_t max_message_bytes;
  Router* router = nullptr;  // Null outside a cluster.
};

}  // namespace tensoryard
