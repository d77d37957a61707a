#include "tensor/memory.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <ranges>

#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {

namespace {

// A reservation is tried several times, because other threads may take the memory freed for it.
constexpr int kMostAttempts = 32;

}  // namespace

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

std::unique_ptr<MemoryBudget> MemoryBudget::MakeUnlimitedPart() {
  auto part = std::make_unique<MemoryBudget>(INT64_MAX / 2);
  part->whole_ = this;
  part->is_account_ = true;
  return part;
}

std::shared_ptr<MemoryBudget> MemoryBudget::OpenAccount() {
  const std::lock_guard lock(accounts_mu_);
  if (accounts_.empty()) accounts_total_ = accounts_.emplace_back(MakeUnlimitedPart()).get();
  for (const auto& account : accounts_ | std::views::drop(1)) {
    if (account.use_count() == 1 && account->used() == 0) return account;
  }
  return accounts_.emplace_back(accounts_.front()->MakeUnlimitedPart());
}

int64_t MemoryBudget::account_bytes() const {
  const MemoryBudget* total = accounts_total_;
  int64_t bytes = total != nullptr ? total->used() : 0;
  for (const auto& quota : quotas_) bytes += quota->account_bytes();
  return bytes;
}

int64_t MemoryBudget::Most(double share_of_spare) const {
  const int64_t for_accounts = std::min(account_bytes(), spare_ / 2);
  if (share_of_spare == 0) return limit_ + for_accounts;
  return limit_ + excused_.load(std::memory_order_relaxed) +
         std::max(for_accounts, static_cast<int64_t>(static_cast<double>(spare_) * share_of_spare));
}

const MemoryBudget* MemoryBudget::Take(int64_t bytes, double share_of_spare) {
  int64_t before = used();
  do {
    if (bytes > limit_ - before && bytes > Most(share_of_spare) - before) return this;
  } while (!used_.compare_exchange_weak(before, before + bytes, std::memory_order_relaxed));
  const MemoryBudget* short_one = whole_ != nullptr ? whole_->Take(bytes, share_of_spare) : nullptr;
  if (short_one != nullptr) used_.fetch_sub(bytes, std::memory_order_relaxed);
  return short_one;
}

const MemoryBudget* MemoryBudget::FindOverdrawn(double share_of_spare) const {
  if (const int64_t now = used(); now > limit_ && now > Most(share_of_spare)) return this;
  return whole_ != nullptr ? whole_->FindOverdrawn(share_of_spare) : nullptr;
}

bool MemoryBudget::TryToRelieve(const MemoryBudget& short_one, int64_t bytes,
                                double share_of_spare) const {
  const MemoryBudget* daemons = this;
  while (daemons->whole_ != nullptr) daemons = daemons->whole_;
  // Skip a request that could never fit, which also keeps Shortage::Missing from overflowing.
  const bool could_fit = bytes - short_one.spare_ <= short_one.limit_;
  return could_fit && daemons->on_shortage_ != nullptr &&
         daemons->on_shortage_({short_one, bytes, share_of_spare, is_account_});
}

absl::StatusOr<Reservation> MemoryBudget::Reserve(int64_t bytes, double share_of_spare) {
  for (int attempt = 1; const MemoryBudget* short_one = Take(bytes, share_of_spare); ++attempt) {
    if (attempt == kMostAttempts || !TryToRelieve(*short_one, bytes, share_of_spare))
      return short_one->Refusal(bytes, short_one->used());
  }
  Reservation reservation(this);
  reservation.bytes_ = bytes;
  return reservation;
}

absl::Status MemoryBudget::CheckHolds(int64_t bytes, double share_of_spare) const {
  for (int attempt = 1; const MemoryBudget* short_one = FindOverdrawn(share_of_spare); ++attempt) {
    if (attempt == kMostAttempts || !TryToRelieve(*short_one, 0, share_of_spare))
      return short_one->Refusal(bytes, std::max<int64_t>(short_one->used() - bytes, 0));
  }
  return absl::OkStatus();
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

absl::Status MessageTooLarge(absl::string_view what, int64_t bytes, int64_t limit) {
  return Error(absl::StatusCode::kResourceExhausted,
               "the %s would take %d bytes (%s), over the message limit of %s; use smaller "
               "batches or a paged transfer, or raise the daemon's --max-message-size",
               what, bytes, FormatBytes(bytes), FormatBytes(limit));
}

}  // namespace tensoryard
