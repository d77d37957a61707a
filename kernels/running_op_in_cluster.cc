// The steps that an op takes only in a cluster: getting a permit to run here, or being forwarded.
#include <utility>

#include "kernels/running_op.h"

namespace tensoryard {

absl::Status RunningOp::AskForPermit() {
  if (def().waits)
    wait_ = std::make_shared<Cancellation>(list_.cancellation ? list_.cancellation->deadline()
                                                              : kNever);
  TY_ASSIGN_OR_RETURN(permit_, list_.router->Admit(call(), list_.routing, wait_));
  if (permit_ == nullptr) {
    Forward();
    return absl::OkStatus();
  }
  request_.retry.NoteEpoch(permit_->epoch);
  if (request_.retry.is_in_ledger() || list_.id.client.empty()) return RunWithPermit();
  request_.retry.EnterLedger([this](absl::Status status) {
    if (status.ok()) status = RunWithPermit();
    if (!status.ok()) Finish(std::move(status));
  });
  return absl::OkStatus();
}

absl::Status RunningOp::RunWithPermit() {
  if (permit_->hash_slots) {
    HashSlotSet done;
    if (!def().runs_as_read()) done = request_.retry.HashSlotsDone(number()) & *permit_->hash_slots;
    part_ = {*permit_->hash_slots & ~done, done.any()};
    is_part_done_ = done.any() && part_->hash_slots.none();
  }
  if (wait_ != nullptr && list_.cancellation != nullptr)
    list_.cancellation->Watch([wait = wait_] { wait->Cancel(); });
  TY_RETURN_IF_ERROR(CheckWanted());
  return RunKernel();
}

absl::Status RunningOp::HandBackPermit(const absl::Status& outcome) {
  absl::Status standing = std::exchange(permit_, nullptr)->Check(outcome);
  if (wait_ != nullptr && list_.cancellation != nullptr) list_.cancellation->Watch(nullptr);
  return standing;
}

void RunningOp::Forward() {
  // Leave the ledger to avoid a deadlock: on the other daemon this op may wait for another attempt
  // at the request, which may in turn be waiting in the ledger here.
  request_.retry.LeaveLedger();
  is_forwarded_ = true;
  must_deliver_ = !def().runs_as_read();
  const auto spent = std::chrono::floor<std::chrono::microseconds>(Now() - started_);
  const bool is_sent = !list_.keeps_outputs && !call().discard_outputs;
  list_.router->Dispatch({.call = &call(),
                          .is_direct = list_.routing.is_direct,
                          .access = list_.access,
                          .id = def().runs_as_read() ? RequestId() : list_.id,
                          .number = number(),
                          .scope = list_.scope,
                          .cancellation = list_.cancellation,
                          .waited = list_.waited + spent,
                          .on_wait = list_.on_wait,
                          .reply_bytes = is_sent ? request_.reply.bytes_left() : INT64_MAX,
                          .reply_encoding = list_.routing.reply_encoding,
                          .is_repeated = &is_repeated_elsewhere_},
                         [this](absl::StatusOr<Outputs> outputs) { Finish(std::move(outputs)); });
}

}  // namespace tensoryard
