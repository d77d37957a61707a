#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace grpc {
class Service;
}

namespace tensoryard {

class DatasetEngine;
class Gate;

// The tf.data service's dispatcher and its one worker. Once `gate` lets calls in, they tell clients
// to dial `advertised`. The references must outlive their server.
std::vector<std::unique_ptr<grpc::Service>> MakeTfDataServices(DatasetEngine& engine,
                                                               const Gate& gate,
                                                               const std::string& advertised,
                                                               int64_t max_message_bytes);

}  // namespace tensoryard
