// The door for TensorFlow's tf.data service clients and workers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/rpc/routed_service.h"
#include "server/tf_data/host.h"

namespace tensoryard::tf_data {

struct Shared;

// Implements the tf.data service's dispatcher, and a worker that runs pipelines on the
// DatasetEngine. In a cluster, the calls for a dataset are forwarded to the primary that serves the
// dataset's hash slot. Thread-safe.
class Door {
 public:
  explicit Door(const Host& host);
  ~Door();

  // Returns the services for one listener, which must be destroyed before the door.
  std::vector<std::unique_ptr<Service>> MakeServices(const Service::Params& params,
                                                     const RoutedService::Options& routing);
  // Starts to forget unused jobs and clients. Call it once the resources have been recovered.
  void StartSweeping();
  // The addresses of the TensorFlow workers that are attached.
  std::vector<std::string> AttachedWorkers() const;

 private:
  const std::unique_ptr<Shared> shared_;
};

}  // namespace tensoryard::tf_data
