// Tracks calls in progress, so that the daemon can limit, drop and stop them.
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

// The registry of "open" calls: streams, blocking calls, and unary calls that may finish later or
// have a large reply to send. It enforces --max-streams and tells the calls when the daemon stops.
//
// It also counts "unread" bytes: replies that hold the daemon's memory because the client has not
// taken them yet. The housekeeper and the MemoryReclaimer free that memory by dropping calls. gRPC
// frees no reply of a connection while a write to its socket is blocked, even if the reply's call
// is cancelled. So if a dropped call keeps its replies, its connection is closed.
//
// Thread-safe. A Call's virtual methods run under the registry's lock, so a call must not hold a
// lock that they take while it enters or leaves.
class OpenCalls {
 public:
  class Call {
   public:
    virtual ~Call() = default;
    // The daemon is stopping. End waiting requests with UNAVAILABLE, and let the others finish.
    virtual void Stop() = 0;
    // Cancel the call, which frees its replies.
    virtual void Drop() = 0;
    // The client's HOST:PORT. Calls from one host share a bound on unread replies.
    virtual std::string client_address() const = 0;

   protected:
    // Bracket the sending of each reply, or the arrival of a request that holds memory meanwhile.
    // DropStalled drops a call that stays between the two for too long.
    void NoteSending(size_t bytes) { sending_since_ = Now() + std::chrono::seconds(bytes >> 20); }
    void NoteSent() { sending_since_ = kNever; }
    // Sets the total size of the call's unsent replies. Call from one thread at a time.
    void NoteUnread(size_t bytes);
    // Records that the client has read part of its replies. If the call will see no further
    // progress until `bytes` more are sent, the client gets extra time for that many bytes.
    void NoteProgress(size_t bytes = 0);

   private:
    friend class OpenCalls;
    // When the current transfer began, plus a second for each MiB. kNever if there is none.
    std::atomic<Instant> sending_since_ = kNever;
    OpenCalls* entered_ = nullptr;
    std::atomic<int64_t> unread_bytes_ = 0;
    std::atomic<Instant> last_progress_ = Instant();
    std::atomic<Instant> next_progress_due_ = Instant();
    // Both guarded by OpenCalls::mu_. gRPC forgets the address of a call that is cancelled.
    Instant dropped_at_ = kNever;
    std::string dropped_client_;
  };

  explicit OpenCalls(size_t limit) : limit_(limit) {}

  // Registers `call`, or returns RESOURCE_EXHAUSTED at the limit. The call must Leave before it is
  // destroyed, even if it was refused.
  absl::Status Enter(Call& call);
  // Registers `call` regardless of the limit. For a call that has run and only has its reply to
  // send.
  void EnterAnyway(Call& call);
  void Leave(Call& call);

  // Drops the calls whose client has not read a reply within `patience`.
  void DropStalled(std::chrono::seconds patience);
  // Drops calls whose clients have stopped reading, until such calls hold at most `most_bytes` / 2
  // of unread replies for each client host, and `most_bytes` in all.
  void BoundUnread(int64_t most_bytes);
  // Drops calls, the longest stalled first, until their unread replies add up to `bytes`. A call
  // qualifies if its client has stopped reading, or if the calls of its connection hold at least
  // `large_bytes`. Returns the unread bytes of the dropped calls, including those dropped earlier
  // that have yet to end.
  int64_t DropUnread(int64_t bytes, int64_t large_bytes);
  int64_t unread_bytes() const { return unread_bytes_; }
  void StopAll();

  size_t size() const;
  uint64_t dropped_count() const { return dropped_count_; }

 private:
  struct Unread {
    Call* call;
    std::string client;
    int64_t bytes;
    Instant last_progress;
    Instant::duration overdue;  // How long ago the client should have read more.
  };

  // The following methods require mu_.

  // Lists the calls that hold replies and are not dropped, the longest stalled first.
  std::vector<Unread> ListUnread() const;
  void Drop(Call* call);
  // Closes the blocked connections of calls that still hold replies `patience` after they were
  // dropped. Returns the unread bytes of all dropped calls.
  int64_t CloseBlocked(Instant::duration patience);

  const size_t limit_;
  std::atomic<int64_t> unread_bytes_ = 0;
  std::atomic<uint64_t> dropped_count_ = 0;
  // Recursive, because gRPC may end a call, which then leaves, on the thread that cancels it.
  mutable std::recursive_mutex mu_;
  absl::flat_hash_set<Call*> calls_;
};

}  // namespace tensoryard
