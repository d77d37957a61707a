// The request ids by which the daemon recognizes a retry.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "tensoryard/v1/ops.pb.h"

namespace tensoryard::client {

// Gives each request an id, which is a random client id and a sequence number. Thread-safe.
//
// Each call in flight borrows a *lane*, a client id that no other call is using. So each request
// can acknowledge the previous one in its lane, which lets the daemon drop that request's receipt,
// and a slow call never makes the daemon keep the receipts of other calls.
class RequestIds {
 private:
  struct Lane {
    std::string client;
    uint64_t sequence = 0;
  };

 public:
  // Keeps one id for one request, through all its attempts.
  class Loan {
   public:
    // Fills in `id`. If `id` is null, the Loan does nothing.
    Loan(RequestIds& ids, v1::RequestId* id);
    Loan(const Loan&) = delete;
    ~Loan();

    // Marks the request as a retry, by setting in its id the time since the first attempt.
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
