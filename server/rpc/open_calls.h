#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "resources/timer.h"

namespace tensoryard {

// The calls that outlive their handler. Thread-safe.
class OpenCalls {
 public:
  class Call {
   public:
    virtual ~Call() = default;

    // The daemon is stopping: end with UNAVAILABLE whatever waits, and finish the rest.
    virtual void Stop() = 0;
    // Cancel the call, and so free its replies.
    virtual void Drop() = 0;

   protected:
    // Around the sending of each reply, or of a request that holds room as it arrives.
    void NoteSending(size_t bytes) { sending_since_ = Now() + std::chrono::seconds(bytes >> 20); }
    void NoteSent() { sending_since_ = kNever; }

   private:
    friend class OpenCalls;

    std::atomic<Instant> sending_since_ = kNever;  // Later by a second for each MiB.
  };

  explicit OpenCalls(size_t limit) : limit_(limit) {}

  // RESOURCE_EXHAUSTED at the limit. A call must leave before it is destroyed, even if it is
  // refused.
  absl::Status Enter(Call& call);
  // For a call that has run, and has only its reply to send.
  void EnterAnyway(Call& call);
  void Leave(Call& call);

  // Drops the calls whose client has not read a reply within `patience`.
  void DropStalled(std::chrono::seconds patience);
  void StopAll();

  size_t size() const;
  uint64_t dropped_count() const { return dropped_count_; }

 private:
  const size_t limit_;
  std::atomic<uint64_t> dropped_count_ = 0;
  mutable std::recursive_mutex mu_;  // gRPC may end a call on the thread that asks it to.
  absl::flat_hash_set<Call*> calls_;
};

}  // namespace tensoryard
