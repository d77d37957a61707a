// The door for TensorFlow's tf.data service clients.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "resources/access/folders.h"
#include "server/rpc/routed_service.h"

namespace tensoryard {

class DatasetEngine;

// Implements the tf.data service's dispatcher and its only worker on the DatasetEngine. In a
// cluster, the calls for a dataset are forwarded to the primary that serves the dataset's hash
// slot. All services made by one door share its jobs. Thread-safe.
class TfDataDoor {
 public:
  // The dispatcher gives clients `advertised` as the worker's address; the string may still change
  // until the gate admits calls. `engine` and `advertised` must outlive the gRPC servers. `folders`
  // are the folders that pipelines may read, for every caller and for forwarded calls too.
  TfDataDoor(DatasetEngine& engine, const std::string& advertised, int64_t max_message_bytes,
             Folders folders);

  std::vector<std::unique_ptr<Service>> MakeServices(const Service::Params& params,
                                                     const RoutedService::Options& routing);

  struct Shared;

 private:
  const std::shared_ptr<Shared> shared_;
};

}  // namespace tensoryard
