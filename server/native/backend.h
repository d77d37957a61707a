// The dependencies of the native door, the tensoryard.v1.Tensoryard service.
#pragma once

#include <cstdint>

#include "kernels/router.h"
#include "resources/resource_manager.h"
#include "server/access/gate.h"
#include "server/rpc/open_calls.h"

namespace tensoryard {

// The parts of the daemon that native calls use. They must all outlive the gRPC server.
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
