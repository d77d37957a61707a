#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "base/timer.h"

namespace tensoryard {

// The calls that outlive their handler, and the replies that their clients have yet to read.
// Thread-safe.
class OpenCalls {
 public:
  class Call {
   public:
    virtual ~Call() = default;
    // The daemon is stopping: end with UNAVAILABLE whatever waits, and finish the rest.
    virtual void Stop() = 0;
    // Cancel the call, and so free its replies.
    virtual void Drop() = 0;
    // The address of the client's host. Calls from one host share a bound on unread replies.
    virtual std::string client_host() const = 0;

   protected:
    // Around the sending of each reply, or of a request that holds room as it arrives.
    void NoteSending(size_t bytes) { sending_since_ = Now() + std::chrono::seconds(bytes >> 20); }
    void NoteSent() { sending_since_ = kNever; }
    // The bytes of all its replies that are not sent yet. For one thread at a time.
    void NoteUnread(size_t bytes);
    // The client has taken some of them. If the next sign of that can come only after `bytes` more,
    // the client gets the time for those.
    void NoteProgress(size_t bytes = 0);

   private:
    friend class OpenCalls;
    std::atomic<Instant> sending_since_ = kNever;  // Later by a second for each MiB.
    OpenCalls* entered_ = nullptr;
    std::atomic<int64_t> unread_bytes_ = 0;
    std::atomic<Instant> last_progress_ = Instant();
    std::atomic<Instant> next_progress_due_ = Instant();
    bool is_dropped_ = false;  // Guarded by the lock of the open calls.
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
  // Of the clients that have stopped reading, drops calls until none has more than `most_bytes` / 2
  // of replies unread, and all together no more than `most_bytes`.
  void BoundUnread(int64_t most_bytes);
  // Drops calls whose replies come to `bytes`, the longest stalled first. It takes those whose
  // client has stopped reading and, whatever their client does, those that hold `large_bytes` or
  // more. Gives what they hold.
  int64_t DropUnread(int64_t bytes, int64_t large_bytes);
  int64_t unread_bytes() const { return unread_bytes_; }
  void StopAll();

  size_t size() const;
  uint64_t dropped_count() const { return dropped_count_; }

 private:
  struct Unread {
    Call* call;
    int64_t bytes;
    Instant last_progress;
    Instant::duration overdue;  // How long ago its client should have taken more.
  };

  // These two are for under the lock. The longest stalled comes first.
  std::vector<Unread> ListUnread() const;
  void Drop(Call* call);

  const size_t limit_;
  std::atomic<int64_t> unread_bytes_ = 0;
  std::atomic<uint64_t> dropped_count_ = 0;
  mutable std::recursive_mutex mu_;  // gRPC may end a call on the thread that asks it to.
  absl::flat_hash_set<Call*> calls_;
};

}  // namespace tensoryard
