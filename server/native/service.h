#pragma once

#include <memory>

#include "server/native/backend.h"

namespace grpc {
class Service;
}

namespace tensoryard {

class Store;

// The native door: the tensoryard.v1.Tensoryard service. `store` must outlive its server.
std::unique_ptr<grpc::Service> MakeNativeService(Store& store, const Backend& backend);

}  // namespace tensoryard
