#include "tensor/memory.h"

#include <cstdlib>

#include "tensor/status.h"
#include "tensor/text.h"

namespace tensoryard {

void Reservation::Resize(int64_t bytes) {
  if (budget_ != nullptr) budget_->used_.fetch_add(bytes - bytes_, std::memory_order_relaxed);
  bytes_ = bytes;
}

absl::StatusOr<Reservation> MemoryBudget::Reserve(int64_t bytes) {
  int64_t before = used();
  do {
    if (bytes > limit_ - before) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "this needs %s, but %s of the memory limit of %s is in use; delete something "
                   "or raise the daemon's --memory-limit",
                   FormatBytes(bytes), FormatBytes(before), FormatBytes(limit_));
    }
  } while (!used_.compare_exchange_weak(before, before + bytes, std::memory_order_relaxed));
  Reservation reservation(this);
  reservation.bytes_ = bytes;
  return reservation;
}

absl::StatusOr<Reservation> Allocator::Reserve(int64_t bytes) const {
  if (budget != nullptr && !overdraw) return budget->Reserve(bytes);
  Reservation reservation(budget);
  reservation.Resize(bytes);
  return reservation;
}

void KeepMessageBuffersWarm() {
  // Freeing one such block raises malloc's adaptive thresholds. Unlike mallopt, this leaves alone
  // a program that has chosen its own.
  void* volatile block = std::malloc(16 << 20);
  std::free(block);
}

absl::Status MessageTooLarge(absl::string_view what, int64_t bytes, int64_t limit) {
  return Error(absl::StatusCode::kResourceExhausted,
               "the %s would take %d bytes (%s), over the message limit of %s; use smaller "
               "batches or a paged transfer, or raise the daemon's --max-message-size",
               what, bytes, FormatBytes(bytes), FormatBytes(limit));
}

}  // namespace tensoryard
