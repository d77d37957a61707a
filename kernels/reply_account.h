// Accounting for the size and the memory of a request's reply.
#pragma once

#include "kernels/executor.h"
#include "kernels/op_context.h"

namespace tensoryard {

// Keeps the reply to a list of ops within the message limit, and reserves memory for the copies
// that the door makes to send it. Not thread-safe: a request runs one op at a time.
class ReplyAccount {
 public:
  // `list` and `budget` must outlive the account.
  ReplyAccount(const OpList& list, MemoryBudget& budget)
      : list_(list), budget_(budget), copies_(&budget) {}

  int64_t limit() const { return list_.max_reply_bytes.value_or(list_.max_message_bytes); }
  int64_t bytes_left() const { return limit() - bytes_; }

  // Fails unless the reply still has room for a handle or an error.
  absl::Status CheckMayStartOp() const;
  ReplyRoom RoomFor(const OpCall& call) const;
  // Counts the outputs of an op that has run, and returns the bytes of copying that they will cost
  // (0 if few). Fails if they exceed the reply's limit or, unless `must_deliver`, the memory limit.
  absl::StatusOr<int64_t> Add(const OpCall& call, const Outputs& outputs, bool must_deliver);

  Reservation TakeRoomForCopies() { return std::move(copies_); }

 private:
  absl::Status CheckFits(int64_t margin) const;

  const OpList& list_;
  MemoryBudget& budget_;
  int64_t bytes_ = 0;
  int64_t copied_bytes_ = 0;
  Reservation copies_;
};

}  // namespace tensoryard
