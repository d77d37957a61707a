#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "kernels/dataset/engine.h"
#include "server/rpc/open_calls.h"

namespace tensoryard {

// Takes back the memory that holds no data: unread replies, passes over datasets, and the holes
// that removed rows leave. So one client's habits do not cost the others their writes. Thread-safe.
//
// Replies and passes give way when a reservation would otherwise be refused. The thread that
// reserves may hold any lock, so it only asks this object's thread, and waits for a short time.
class MemoryReclaimer {
 public:
  // The references must outlive it.
  MemoryReclaimer(ResourceManager& manager, OpenCalls& calls, DatasetEngine& datasets);

  // As a MemoryBudget::ShortageHandler.
  bool Relieve(const MemoryBudget::Shortage& shortage);
  // Whether it has compacted a resource since the last call.
  bool HasCompacted() { return has_compacted_.exchange(false); }
  // From then on it does nothing.
  void Stop();

 private:
  struct Request {
    MemoryBudget::Shortage shortage;
    std::optional<bool> is_relieved;
  };

  void Serve(const std::stop_token& stop);
  // Gives the bytes that are about to be freed.
  int64_t Free(const MemoryBudget::Shortage& shortage);
  // Keeps replies and passes within their bounds while nobody is short.
  void Sweep();
  void CompactResources(const std::stop_token& stop);

  ResourceManager& manager_;
  OpenCalls& calls_;
  DatasetEngine& datasets_;

  Mutex mu_;
  std::condition_variable_any asked_;
  std::condition_variable_any answered_;
  std::list<std::shared_ptr<Request>> requests_ ABSL_GUARDED_BY(mu_);
  std::atomic<bool> is_stopped_ = false;
  std::atomic<bool> has_compacted_ = false;
  std::jthread server_;
  std::jthread compactor_;
};

}  // namespace tensoryard
