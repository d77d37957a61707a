// The executor's side of applying a retried request's writes only once.
#pragma once

#include <vector>

#include "kernels/op_call.h"
#include "resources/commit/effect.h"
#include "resources/commit/request_ledger.h"

namespace tensoryard {

// Tracks how far earlier attempts at a request got, and keeps outputs for later attempts, so that
// each of the request's writes applies once.
//
// An attempt enters the RequestLedger, which makes it wait for any other attempt and then says how
// far the request has got. Each write is journaled with a receipt, which records that progress and
// carries the outputs of the ops before the write. Ops are identified by their number in the
// client's request. Not thread-safe: a request runs one op at a time.
class RetryState {
 public:
  // `ledger` and `id` must outlive this object. An id without a client means that no retry can
  // come.
  RetryState(RequestLedger& ledger, const RequestId& id) : ledger_(ledger), id_(id) {}

  bool is_in_ledger() const { return is_in_ledger_; }
  // Calls `done`, now or on another thread, once no other attempt is running.
  void EnterLedger(Callback<absl::Status> done);
  // Leaves the outputs of large reads in the ledger, for a retry. Does nothing unless the attempt
  // is in the ledger.
  void LeaveLedger();
  // Leaves the ledger if `epoch`, from a Router::Permit, has changed. Hash slots that move to this
  // daemon bring their receipts with them, so the ledger must then be consulted again.
  void NoteEpoch(uint64_t epoch);

  // Whether an earlier attempt completed the whole op and, for an op on a sharded table, the hash
  // slots in which it did.
  bool IsDone(uint32_t number) const { return number < earlier_.ops_done; }
  HashSlotSet HashSlotsDone(uint32_t number) const { return earlier_.HashSlotsDoneWith(number); }
  // The outputs that an earlier attempt kept for the op, or null.
  const Outputs* EarlierResult(uint32_t number) const;

  // The receipt to journal with the op's write.
  Receipt ReceiptFor(uint32_t number) const { return {id_, number + 1, unlogged_results_}; }
  // Saves the outputs of an op that has ended, to go into the receipt of the request's next write.
  void KeepResult(const OpDef& def, uint32_t number, const Outputs& outputs);
  // Notes that a receipt from ReceiptFor has carried the saved outputs to the journal.
  void NoteLogged() { unlogged_results_.clear(); }

 private:
  RequestLedger& ledger_;
  const RequestId& id_;
  bool is_in_ledger_ = false;
  uint64_t epoch_ = 0;
  Receipt earlier_;
  std::vector<Receipt::Result> unlogged_results_;
  int64_t kept_read_bytes_ = 0;
  std::vector<Receipt::Result> large_reads_;  // Too large to journal.
};

}  // namespace tensoryard
