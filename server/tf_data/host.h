// The parts of the daemon that the tf.data service runs on.
#pragma once

#include <chrono>
#include <string>

#include "kernels/dataset/engine.h"
#include "server/rpc/call_router.h"
#include "server/rpc/dialer.h"

namespace tensoryard::tf_data {

// The objects must outlive the door.
struct Host {
  DatasetEngine& engine;
  Dialer& dialer;
  CallRouter* router;  // Null outside a cluster.
  // The rights of TensorFlow's clients and workers, which hold for forwarded calls too.
  AccessPtr access;
  // The address at which they reach the daemon. It may still change until the gate admits calls.
  const std::string& advertised;
  int64_t max_message_bytes;
  int64_t worker_count;  // --worker-count, or 0.
  std::chrono::seconds worker_timeout;
  std::string data_dir;
};

}  // namespace tensoryard::tf_data
