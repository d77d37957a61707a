// The parts of the daemon that TensorFlow's contexts and sessions run on.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "kernels/executor.h"
#include "kernels/graph/frame.h"
#include "server/rpc/dialer.h"
#include "server/tf_ps/rendezvous.h"

namespace tensoryard::tf_ps {

// The rights and the origin of a call.
struct Caller {
  AccessPtr access;
  std::string host;  // An IP address.
};

// Fetches values that other TensorFlow tasks have sent to this one. Thread-safe.
class Puller {
 public:
  using Route = Dialer::Route;
  // Receives a serialized Transfer, which is valid until the callback returns.
  using Done = Callback<absl::StatusOr<grpc::ByteBuffer*>>;

  virtual ~Puller() = default;
  virtual void Pull(const Route& route, int64_t step_id, const std::string& key,
                    std::shared_ptr<const Cancellation> cancellation, Done done) = 0;
};

// The dependencies that all contexts and sessions share. It must outlive their calls.
struct Host {
  // The allocator for state that clients keep between calls. It uses at most half of the spare
  // room, so that reads still work at the memory limit.
  Allocator allocator() const { return {.budget = &manager.budget(), .share_of_spare = 0.5}; }

  // Runs `work` on this thread if `cost_bytes` is small, and otherwise as a long task on the pool.
  void Run(int64_t cost_bytes, std::function<void()> work) const {
    cost_bytes <= kMaxInlineBytes
        ? work()
        : manager.pool().ScheduleLong("TensorFlow messages", std::move(work));
  }

  ResourceManager& manager;
  OpObserver& observer;
  Puller& puller;
  const int64_t max_message_bytes;
  Router* const router = nullptr;  // Null outside a cluster of daemons.
  DatasetEngine* const datasets = nullptr;
  const FileRoot* const checkpoint_root = nullptr;
  const std::shared_ptr<Rendezvous> rendezvous = std::make_shared<Rendezvous>(manager);
};

}  // namespace tensoryard::tf_ps
