// The standard gRPC health check.
#pragma once

#include <memory>

#include "server/rpc/service.h"

namespace tensoryard {

// Serves grpc.health.v1 for the service names "" and "tensoryard.v1.Tensoryard". Callers need no
// token. Unlike gRPC's built-in health service, it starts out NOT_SERVING. Thread-safe.
class HealthService : public Service {
 public:
  static std::unique_ptr<HealthService> Create(OpenCalls& calls, MemoryBudget& budget);

  virtual void SetServing(bool serving) = 0;

 protected:
  using Service::Service;
};

}  // namespace tensoryard
