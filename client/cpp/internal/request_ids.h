#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "tensoryard/v1/ops.pb.h"

namespace tensoryard::client {

// Gives each request an id. Thread-safe.
//
// Every call in flight has a client id to itself. So each request acknowledges the one before it,
// and a slow call never makes the daemon keep the receipts of others.
class RequestIds {
 private:
  struct Lane {
    std::string client;
    uint64_t sequence = 0;
  };

 public:
  // Keeps one id for one request, through all its attempts.
  class Lease {
   public:
    // Fills in `id`. If that is null, this does nothing.
    Lease(RequestIds& ids, v1::RequestId* id);
    Lease(const Lease&) = delete;
    ~Lease();

    // Brings the id's age up to date.
    void MarkRetry() const;

   private:
    RequestIds& ids_;
    v1::RequestId* const id_;
    const std::chrono::steady_clock::time_point first_sent_ = std::chrono::steady_clock::now();
    Lane lane_;
  };

 private:
  std::mutex mu_;
  std::vector<Lane> idle_;  // Guarded by mu_.
};

}  // namespace tensoryard::client
