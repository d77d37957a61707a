// gRPC server reflection, which lets generic clients discover the daemon's API.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/rpc/service.h"

namespace tensoryard {

// Returns the v1 and v1alpha reflection services. They list themselves and the services in `names`,
// and need no token. `calls` and `budget` must outlive the gRPC server.
std::vector<std::unique_ptr<Service>> MakeReflectionServices(std::vector<std::string> names,
                                                             OpenCalls& calls,
                                                             MemoryBudget& budget);

}  // namespace tensoryard
