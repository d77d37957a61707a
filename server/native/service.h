#pragma once

#include <memory>

#include "server/native/backend.h"
#include "server/native/resource_admin.h"
#include "server/rpc/service.h"

namespace tensoryard {

// The native door: the tensoryard.v1.Tensoryard service. The references must outlive its server.
std::unique_ptr<Service> MakeNativeService(Store& store, ResourceAdmin& admin,
                                           const Backend& backend);

}  // namespace tensoryard
