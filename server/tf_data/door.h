#pragma once

#include <memory>
#include <string>
#include <vector>

#include "resources/access/folders.h"
#include "server/rpc/routed_service.h"

namespace tensoryard {

class DatasetEngine;

// The tf.data service's dispatcher and its one worker. In a cluster, those of a dataset are at the
// primary of its slot.
class TfDataDoor {
 public:
  // Once their gate lets calls in, the services tell clients to dial `advertised`. The references
  // must outlive their servers. All callers have the same `folders`, through whichever daemon.
  TfDataDoor(DatasetEngine& engine, const std::string& advertised, int64_t max_message_bytes,
             Folders folders);

  std::vector<std::unique_ptr<Service>> MakeServices(const Service::Params& params,
                                                     const RoutedService::Way& way);

  struct Shared;

 private:
  const std::shared_ptr<Shared> shared_;
};

}  // namespace tensoryard
