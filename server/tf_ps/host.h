#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "kernels/executor.h"
#include "kernels/graph/frame.h"
#include "server/tf_ps/rendezvous.h"

namespace grpc {
class ByteBuffer;
}

namespace tensoryard::tf_ps {

// Who has made a call.
struct Caller {
  AccessPtr access;
  std::string host;  // An IP address.
};

// Takes values from the rendezvous of other tasks. Thread-safe.
class Puller {
 public:
  // Where a task is, as far as clients have said.
  struct Route {
    std::string address;  // As the cluster spells it.
    std::string creator;  // The host that gave the cluster.
    std::string caller;   // The host whose call needs the value.

    auto operator<=>(const Route&) const = default;  // NOLINT(modernize-use-nullptr)
  };
  // Gets a Transfer, which lasts until it returns.
  using Done = Callback<absl::StatusOr<grpc::ByteBuffer*>>;

  virtual ~Puller() = default;
  virtual void Pull(const Route& route, int64_t step_id, const std::string& key,
                    std::shared_ptr<const Cancellation> cancellation, Done done) = 0;
};

// What all contexts and sessions run on. It must outlive their calls.
struct Host {
  // For what clients keep between their calls, which must leave room for reads at the limit.
  Allocator allocator() const { return {.budget = &manager.budget(), .share_of_spare = 0.5}; }

  // Runs `work` here or, if that would hold this thread for long, on the pool.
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
  const std::shared_ptr<Rendezvous> rendezvous = std::make_shared<Rendezvous>(manager);
};

}  // namespace tensoryard::tf_ps
