#include "tensor/memory.h"

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "tensor/status.h"
#include "tensor/text.h"

namespace tensoryard {

void Reservation::Resize(int64_t bytes) {
  for (MemoryBudget* budget = budget_; budget != nullptr; budget = budget->whole_) {
    budget->used_.fetch_add(bytes - bytes_, std::memory_order_relaxed);
  }
  bytes_ = bytes;
}

void MemoryBudget::AddQuota(std::string pattern, int64_t limit) {
  MemoryBudget& quota = *quotas_.emplace_back(std::make_unique<MemoryBudget>(limit, spare_));
  quota.whole_ = this;
  quota.pattern_ = std::move(pattern);
  std::ranges::stable_sort(quotas_, std::greater(), [](const auto& each) {
    return std::pair(!each->pattern_.ends_with('*'), each->pattern_.size());
  });
}

MemoryBudget& MemoryBudget::For(absl::string_view container) {
  if (whole_ != nullptr) return whole_->For(container);
  for (const auto& quota : quotas_) {
    if (!container.empty() && MatchesPattern(quota->pattern_, container)) return *quota;
  }
  return *this;
}

absl::Status MemoryBudget::Refusal(int64_t bytes, int64_t used) const {
  const bool is_quota = whole_ != nullptr;
  return Error(absl::StatusCode::kResourceExhausted,
               "this needs %s, but %s of the %s of %s%s is in use, requests included; delete "
               "something, send less at once, or raise the daemon's %s",
               FormatBytes(bytes), FormatBytes(used), is_quota ? "quota" : "memory limit",
               FormatBytes(limit_), is_quota ? " for " + Quote(pattern_) : "",
               is_quota ? "--quota" : "--memory-limit");
}

void MemoryBudget::ExcuseOverdrawnQuotas() {
  for (const auto& quota : quotas_)
    quota->excused_ = std::max<int64_t>(quota->used() - quota->limit_, 0);
}

int64_t MemoryBudget::Most(double share_of_spare) const {
  if (share_of_spare == 0) return limit_;
  return limit_ + excused_.load(std::memory_order_relaxed) +
         static_cast<int64_t>(static_cast<double>(spare_) * share_of_spare);
}

absl::Status MemoryBudget::Take(int64_t bytes, double share_of_spare) {
  const int64_t most = Most(share_of_spare);
  int64_t before = used();
  do {
    if (bytes > most - before) return Refusal(bytes, before);
  } while (!used_.compare_exchange_weak(before, before + bytes, std::memory_order_relaxed));
  if (whole_ == nullptr) return absl::OkStatus();
  absl::Status status = whole_->Take(bytes, share_of_spare);
  if (!status.ok()) used_.fetch_sub(bytes, std::memory_order_relaxed);
  return status;
}

absl::StatusOr<Reservation> MemoryBudget::Reserve(int64_t bytes, double share_of_spare) {
  TY_RETURN_IF_ERROR(Take(bytes, share_of_spare));
  Reservation reservation(this);
  reservation.bytes_ = bytes;
  return reservation;
}

absl::Status MemoryBudget::CheckHolds(int64_t bytes, double share_of_spare) const {
  if (const int64_t now = used(); now > Most(share_of_spare)) {
    return Refusal(bytes, std::max<int64_t>(now - bytes, 0));
  }
  return whole_ != nullptr ? whole_->CheckHolds(bytes, share_of_spare) : absl::OkStatus();
}

Allocator Allocator::For(absl::string_view container) const {
  Allocator allocator = *this;
  if (budget != nullptr) allocator.budget = &budget->For(container);
  return allocator;
}

absl::StatusOr<Reservation> Allocator::Reserve(int64_t bytes) const {
  if (budget != nullptr && !overdraw) return budget->Reserve(bytes, share_of_spare);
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
