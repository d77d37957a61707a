// Transactions: several ops on one container that apply together or not at all.
//
// A transaction runs as a single op, which is declared for each request. Its inputs are the handles
// that its ops name, and its outputs are all of theirs that are not discarded. So rights, quotas,
// retries, routing and waiting work for it as for any op.
//
// Its kernel submits one Write that has every named resource as a target, so no other write to them
// comes between. That write's planner runs the ops' kernels in order, on its own thread, and plans
// their writes into one record. An op that has to wait parks the whole transaction, which discards
// what it has planned and starts again when it is woken. docs/transactions.md has the rules.
#pragma once

#include <optional>
#include <vector>

#include "kernels/op_call.h"
#include "resources/commit/receipt.h"

namespace tensoryard {

// The declaration under which all transactions are counted in metrics. No request can name it.
const OpDef& TransactionDef();

// Returns one op that runs `calls` as a transaction. Each must have passed OpCall::CheckComplete.
// Fails for ops that a transaction cannot hold, and for resources in several containers.
absl::StatusOr<OpCall> MakeTransaction(std::vector<OpCall> calls);

// The number of outputs that each of the transaction's ops adds to its own, in order.
std::vector<size_t> OutputCounts(const Transaction& transaction);
// The index of the op that a transaction's error blames, if any. It is read from the message, which
// is all that remains of the error once another daemon has relayed it.
std::optional<size_t> BlamedOp(const absl::Status& status);

}  // namespace tensoryard
