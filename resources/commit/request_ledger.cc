#include "resources/commit/request_ledger.h"

#include <algorithm>
#include <utility>

#include "tensor/status.h"

namespace tensoryard {
namespace {

// Approximate sizes, including the overhead of the maps and lists that hold the objects.
constexpr int64_t kClientBytes = 256;
constexpr int64_t kReceiptBytes = 192;
constexpr int64_t kResultBytes = 64;
constexpr int64_t kProgressBytes = sizeof(Receipt::Progress);
// A result of this size counts as bulky. It is larger than any handle.
constexpr int64_t kMinBulkBytes = 2048;

// An allowance for a retry's time in transit, which its stated age leaves out. It applies when
// deciding whether a full ledger may have dropped the retry's receipt.
constexpr std::chrono::seconds kTransitTime(10);

absl::Status Unknown(const RequestId& id, absl::string_view reason) {
  return Error(absl::StatusCode::kUnknown,
               "the outcome of request %d is unknown, and it was not run again: %s", id.sequence,
               reason);
}

// Merges `added` into the receipt, so that each hash slot is in only one Progress: its furthest.
void AddProgress(Receipt::Progress added, Receipt& receipt) {
  for (Receipt::Progress& part : receipt.progress) {
    if (part.ops_done > added.ops_done) added.hash_slots &= ~part.hash_slots;
    if (part.ops_done == added.ops_done) added.hash_slots |= part.hash_slots;
  }
  for (Receipt::Progress& part : receipt.progress) part.hash_slots &= ~added.hash_slots;
  receipt.progress.push_back(added);
  std::erase_if(receipt.progress,
                [](const Receipt::Progress& part) { return part.hash_slots.none(); });
}

}  // namespace

RequestLedger::RequestLedger(MemoryBudget& budget, ThreadPool& pool,
                             std::function<Clock::time_point()> now)
    : max_bytes_(std::min<int64_t>(budget.limit() / 32, 256 << 20)),
      max_bulk_bytes_(std::min<int64_t>(budget.limit() / 16, 512 << 20)),
      pool_(pool),
      now_(std::move(now)),
      memory_(&budget) {}

void RequestLedger::Begin(const RequestId& id, std::function<void(absl::StatusOr<Receipt>)> start) {
  if (id.client.empty()) return start(Receipt{});
  absl::StatusOr<Receipt> earlier;
  {
    const MutexLock lock(mu_);
    if (const auto found = running_.find({id.client, id.sequence}); found != running_.end()) {
      return found->second.push_back([this, id, start = std::move(start), parked = now_()] {
        RequestId aged = id;
        aged.retry_age += std::chrono::ceil<std::chrono::microseconds>(now_() - parked);
        Begin(aged, start);
      });
    }
    earlier = Look(id);
    if (earlier.ok()) running_.try_emplace({id.client, id.sequence});
  }
  start(std::move(earlier));
}

void RequestLedger::End(const RequestId& id) {
  if (id.client.empty()) return;
  const MutexLock lock(mu_);
  auto ended = running_.extract({id.client, id.sequence});
  for (Attempt& retry : ended.mapped()) pool_.Schedule(std::move(retry));
}

absl::StatusOr<Receipt> RequestLedger::Look(const RequestId& id) {
  if (const auto found = by_id_.find(id.client); found != by_id_.end()) {
    Client& client = *found->second;
    // Apply the acknowledgement now, to free a consumer's last tuple while it waits for the next.
    if (client.bulk_bytes > 0) Acknowledge(client, std::min(id.acknowledged, id.sequence - 1));
    if (id.sequence <= client.acknowledged) {
      return Unknown(id, "its client has acknowledged it, or has too many open after it");
    }
    const auto receipt = client.receipts.find(id.sequence);
    if (receipt != client.receipts.end()) return receipt->second;
  }
  if (id.retry_age > kRetryWindow) {
    return Unknown(
        id, absl::StrFormat("it was first sent more than %d minutes ago", kRetryWindow.count()));
  }
  if (id.retry_age.count() > 0 && forgotten_until_ &&
      now_() - id.retry_age - kTransitTime <= *forgotten_until_) {
    return Unknown(id, "the daemon ran out of room for request ids; raise its --memory-limit");
  }
  return Receipt{.id = id};
}

void RequestLedger::Add(const Receipt& receipt) {
  const RequestId& id = receipt.id;
  const MutexLock lock(mu_);
  if (const auto found = by_id_.find(id.client); found != by_id_.end()) {
    clients_.splice(clients_.end(), clients_, found->second);
  } else {
    Count(clients_.emplace_back(Client{.id = id.client}), kClientBytes);
    by_id_.emplace(clients_.back().id, std::prev(clients_.end()));
  }
  Client& client = clients_.back();
  client.last_write = now_();
  Acknowledge(client, id.acknowledged);
  if (id.sequence > client.acknowledged) {
    const auto [place, is_new] = client.receipts.try_emplace(id.sequence, Receipt{.id = id});
    Receipt& kept = place->second;
    if (is_new) Count(client, kReceiptBytes);
    for (const Receipt::Result& result : receipt.results) {
      auto kept_result =
          std::ranges::lower_bound(kept.results, result.op, {}, &Receipt::Result::op);
      if (kept_result == kept.results.end() || kept_result->op != result.op) {
        kept_result = kept.results.insert(kept_result, {result.op});
      } else if (receipt.ops_done > kept.ops_done) {
        CountResult(client, kept_result->outputs, -1);
      } else {
        continue;
      }
      CountResult(client, kept_result->outputs = result.outputs, 1);
    }
    kept.ops_done = std::max(kept.ops_done, receipt.ops_done);
    const int64_t count_before = std::ssize(kept.progress);
    for (const Receipt::Progress& part : receipt.progress) AddProgress(part, kept);
    Count(client, (std::ssize(kept.progress) - count_before) * kProgressBytes);
  }
  // So that one client that never acknowledges does not push out all the others.
  while (client.bytes > max_bytes_ / 4 && client.receipts.size() > 1) {
    Acknowledge(client, client.receipts.begin()->first);
  }
  if (client.bulk_bytes > max_bulk_bytes_) GiveUpBulk(client);
  while (bulk_bytes_ > max_bulk_bytes_) GiveUpBulk(*with_bulk_.begin()->second);
  Forget(client.last_write);
  memory_.Resize(bytes_);
}

uint32_t RequestLedger::OpsDone(const RequestId& id) {
  const MutexLock lock(mu_);
  const auto client = by_id_.find(id.client);
  if (client == by_id_.end()) return 0;
  const auto receipt = client->second->receipts.find(id.sequence);
  return receipt == client->second->receipts.end() ? 0 : receipt->second.ops_done;
}

void RequestLedger::Acknowledge(Client& client, uint64_t sequence) {
  client.acknowledged = std::max(client.acknowledged, sequence);
  while (!client.receipts.empty() && client.receipts.begin()->first <= sequence) {
    Count(client,
          -kReceiptBytes - std::ssize(client.receipts.begin()->second.progress) * kProgressBytes);
    for (const Receipt::Result& result : client.receipts.begin()->second.results) {
      CountResult(client, result.outputs, -1);
    }
    client.receipts.erase(client.receipts.begin());
  }
}

void RequestLedger::Count(Client& client, int64_t bytes) {
  client.bytes += bytes;
  bytes_ += bytes;
}

void RequestLedger::CountResult(Client& client, const Outputs& outputs, int sign) {
  const int64_t bytes = KeptBytes(outputs);
  Count(client, sign * (kResultBytes + (bytes < kMinBulkBytes ? bytes : 0)));
  if (bytes < kMinBulkBytes) return;
  if (client.bulk_bytes == 0) {
    client.bulk_place = with_bulk_.empty() ? 0 : with_bulk_.rbegin()->first + 1;
    with_bulk_.emplace(client.bulk_place, &client);
  }
  client.bulk_bytes += sign * bytes;
  bulk_bytes_ += sign * bytes;
  if (client.bulk_bytes == 0) with_bulk_.erase(client.bulk_place);
}

void RequestLedger::GiveUpBulk(Client& client) {
  for (auto& [sequence, receipt] : client.receipts) {
    for (Receipt::Result& result : receipt.results) {
      if (KeptBytes(result.outputs) < kMinBulkBytes) continue;
      CountResult(client, std::exchange(result.outputs, {}), -1);
      CountResult(client, result.outputs, 1);
    }
  }
}

void RequestLedger::Forget(Clock::time_point now) {
  while (clients_.size() > 1) {
    Client& oldest = clients_.front();
    const bool has_expired = now - oldest.last_write > 2 * kRetryWindow;
    if (!has_expired && bytes_ <= max_bytes_) return;
    if (!has_expired) forgotten_until_ = oldest.last_write;
    GiveUpBulk(oldest);
    bytes_ -= oldest.bytes;
    by_id_.erase(oldest.id);
    clients_.pop_front();
  }
}

void RequestLedger::NoteForgotten(Clock::duration ago) {
  const MutexLock lock(mu_);
  forgotten_until_ = std::max(forgotten_until_, std::optional(now_() - ago));
}

void RequestLedger::Clear() {
  const MutexLock lock(mu_);
  by_id_.clear();
  with_bulk_.clear();
  clients_.clear();
  bulk_bytes_ = 0;
  memory_.Resize(bytes_ = 0);
}

int64_t RequestLedger::bytes() const {
  const MutexLock lock(mu_);
  return bytes_;
}

RequestLedger::Contents RequestLedger::contents() const {
  const MutexLock lock(mu_);
  Contents contents;
  if (forgotten_until_) contents.forgotten_ago = now_() - *forgotten_until_;
  for (const Client& client : clients_) {
    if (now_() - client.last_write > 2 * kRetryWindow) continue;
    for (const auto& [sequence, receipt] : client.receipts) {
      contents.receipts.emplace_back(receipt).id.acknowledged = client.acknowledged;
    }
  }
  return contents;
}

}  // namespace tensoryard
