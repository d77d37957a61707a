#pragma once

#include <memory>

namespace grpc {
class Service;
}

namespace tensoryard {

// grpc.health.v1, for "" and the native service. Unlike gRPC's own, it starts out NOT_SERVING.
// Thread-safe.
class HealthService {
 public:
  static std::unique_ptr<HealthService> Create();
  virtual ~HealthService() = default;

  virtual grpc::Service& service() = 0;
  virtual void SetServing(bool serving) = 0;
};

}  // namespace tensoryard
