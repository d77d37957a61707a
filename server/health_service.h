#pragma once

#include <memory>

#include "server/rpc/service.h"

namespace tensoryard {

// grpc.health.v1, for "" and the native service. It needs no token. Unlike gRPC's own, it starts
// out NOT_SERVING. Thread-safe.
class HealthService : public Service {
 public:
  static std::unique_ptr<HealthService> Create(OpenCalls& calls, MemoryBudget& budget);

  virtual void SetServing(bool serving) = 0;

 protected:
  using Service::Service;
};

}  // namespace tensoryard
