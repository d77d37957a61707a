#pragma once

#include <memory>

#include "server/native/backend.h"
#include "server/rpc/service.h"

namespace tensoryard {

class Store;

// The native door: the tensoryard.v1.Tensoryard service. `store` must outlive its server.
std::unique_ptr<Service> MakeNativeService(Store& store, const Backend& backend);

}  // namespace tensoryard
