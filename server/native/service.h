#pragma once

#include <memory>

#include "server/native/backend.h"
#include "server/native/holdings.h"
#include "server/rpc/service.h"

namespace tensoryard {

// The native door: the tensoryard.v1.Tensoryard service. The references must outlive its server.
std::unique_ptr<Service> MakeNativeService(Store& store, Holdings& holdings,
                                           const Backend& backend);

}  // namespace tensoryard
