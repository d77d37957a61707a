// The native door: the gRPC service that tensoryard's own clients call.
#pragma once

#include <memory>

#include "server/native/backend.h"
#include "server/native/resource_admin.h"
#include "server/rpc/service.h"

namespace tensoryard {

class Snapshots;

// Returns the tensoryard.v1.Tensoryard service. `store`, `admin` and the objects that `backend`
// refers to must outlive the gRPC server.
std::unique_ptr<Service> MakeNativeService(Store& store, ResourceAdmin& admin, Snapshots& snapshots,
                                           const Backend& backend);

}  // namespace tensoryard
