#pragma once

#include <cstdint>
#include <memory>

namespace grpc {
class Service;
}

namespace tensoryard {

class ResourceManager;

// The native door: the tensoryard.v1.Tensoryard service. `manager` must outlive its server.
std::unique_ptr<grpc::Service> MakeNativeService(ResourceManager& manager,
                                                 int64_t max_message_bytes);

}  // namespace tensoryard
