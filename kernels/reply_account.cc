#include "kernels/reply_account.h"

#include <algorithm>

namespace tensoryard {
namespace {

// The room that the reply must still have before an op starts. Any handle or error fits in it, so
// an op that has written never fails for the size of such an output.
constexpr int64_t kReplyMargin = 8192;
constexpr int64_t kReplyBytesPerOp = 8;

// The bytes of the string outputs, which a door copies even in an encoding that copies nothing
// else.
int64_t PackedTextBytes(const Outputs& outputs) {
  int64_t bytes = 0;
  const auto count = [&](const Tensor& tensor) {
    if (tensor.dtype() == DType::kString) bytes += tensor.PackedBytes();
  };
  for (const Value& value : outputs) {
    if (const auto* tensor = std::get_if<Tensor>(&value)) count(*tensor);
    if (const auto* list = std::get_if<TensorList>(&value)) std::ranges::for_each(*list, count);
  }
  return bytes;
}

}  // namespace

absl::Status ReplyAccount::CheckFits(int64_t margin) const {
  if (margin <= bytes_left()) return absl::OkStatus();
  return MessageTooLarge("reply", bytes_ + margin, limit());
}

absl::Status ReplyAccount::CheckMayStartOp() const { return CheckFits(kReplyMargin); }

ReplyRoom ReplyAccount::RoomFor(const OpCall& call) const {
  if (call.discard_outputs || list_.reply_bytes == nullptr) return {};
  return {bytes_left() - kReplyMargin, list_.reply_bytes};
}

absl::StatusOr<int64_t> ReplyAccount::Add(const OpCall& call, const Outputs& outputs,
                                          bool must_deliver) {
  bytes_ += kReplyBytesPerOp;
  if (call.discard_outputs || list_.reply_bytes == nullptr) return 0;
  int64_t bytes = 0;
  for (const Value& value : outputs) bytes += list_.reply_bytes(value);
  bytes_ += bytes;
  TY_RETURN_IF_ERROR(CheckFits(kReplyMargin / 2));
  const int64_t copied =
      list_.reply_copies > 0 ? bytes * list_.reply_copies : PackedTextBytes(outputs);
  copied_bytes_ += copied;
  if (copied < kReplyMargin) return 0;
  // An op that writes may overdraw the budget, so that a consumer can drain a full daemon. Unless
  // its outputs would be lost, it may do so only while the budget is within its limit, or many ops
  // that wait for one tuple would each overdraw for it.
  Allocator allocator = ForRequests(budget_);
  allocator.overdraw =
      must_deliver || (!call.def->runs_as_read() && budget_.used() <= budget_.limit());
  TY_ASSIGN_OR_RETURN(const Reservation room, allocator.Reserve(copied));
  copies_.Resize(copied_bytes_);
  return copied;
}

}  // namespace tensoryard
