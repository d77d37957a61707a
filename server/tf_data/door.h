#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "server/rpc/service.h"

namespace tensoryard {

class DatasetEngine;

// The tf.data service's dispatcher and its one worker. Once their gate lets calls in, they tell
// clients to dial `advertised`. The references must outlive their server.
std::vector<std::unique_ptr<Service>> MakeTfDataServices(DatasetEngine& engine,
                                                         const Service::Terms& terms,
                                                         const std::string& advertised,
                                                         int64_t max_message_bytes);

}  // namespace tensoryard
