#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/rpc/service.h"

namespace tensoryard {

// gRPC's reflection, as v1 and as v1alpha. It lists itself and the services of these `names`, and
// needs no token. The references must outlive its server.
std::vector<std::unique_ptr<Service>> MakeReflectionServices(std::vector<std::string> names,
                                                             OpenCalls& calls,
                                                             MemoryBudget& budget);

}  // namespace tensoryard
