#include "resources/commit/request_ledger.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/hash/hash.h"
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
      now_(std::move(now)) {
  for (Stripe& stripe : stripes_) {
    const MutexLock lock(stripe.mu);
    stripe.memory = Reservation(&budget);
  }
}

RequestLedger::Stripe& RequestLedger::StripeOf(absl::string_view client) {
  return stripes_.at(absl::HashOf(client) % stripes_.size());
}

void RequestLedger::Begin(const RequestId& id, std::function<void(absl::StatusOr<Receipt>)> start) {
  if (id.client.empty()) return start(Receipt{});
  absl::StatusOr<Receipt> earlier;
  {
    Stripe& stripe = StripeOf(id.client);
    const MutexLock lock(stripe.mu);
    if (const auto found = stripe.running.find({id.client, id.sequence});
        found != stripe.running.end()) {
      return found->second.push_back([this, id, start = std::move(start), parked = now_()] {
        RequestId aged = id;
        aged.retry_age += std::chrono::ceil<std::chrono::microseconds>(now_() - parked);
        Begin(aged, start);
      });
    }
    earlier = Look(stripe, id);
    if (earlier.ok()) stripe.running.try_emplace({id.client, id.sequence});
  }
  start(std::move(earlier));
}

void RequestLedger::End(const RequestId& id) {
  if (id.client.empty()) return;
  Stripe& stripe = StripeOf(id.client);
  const MutexLock lock(stripe.mu);
  auto ended = stripe.running.extract({id.client, id.sequence});
  for (Attempt& retry : ended.mapped()) pool_.Schedule(std::move(retry));
}

absl::StatusOr<Receipt> RequestLedger::Look(Stripe& stripe, const RequestId& id) {
  if (const auto found = stripe.by_id.find(id.client); found != stripe.by_id.end()) {
    Client& client = *found->second;
    // Apply the acknowledgement now, to free a consumer's last tuple while it waits for the next.
    if (client.bulk_bytes > 0)
      Acknowledge(stripe, client, std::min(id.acknowledged, id.sequence - 1));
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
  if (id.retry_age.count() > 0 && now_() - id.retry_age - kTransitTime <= forgotten_until_.load())
    return Unknown(id, "the daemon ran out of room for request ids; raise its --memory-limit");
  return Receipt{.id = id};
}

void RequestLedger::Add(const Receipt& receipt) {
  const RequestId& id = receipt.id;
  Clock::time_point now;
  {
    Stripe& stripe = StripeOf(id.client);
    const MutexLock lock(stripe.mu);
    Clients& clients = stripe.clients;
    if (const auto found = stripe.by_id.find(id.client); found != stripe.by_id.end()) {
      clients.splice(clients.end(), clients, found->second);
    } else {
      Count(stripe, clients.emplace_back(Client{.id = id.client}), kClientBytes);
      stripe.by_id.emplace(clients.back().id, std::prev(clients.end()));
    }
    Client& client = clients.back();
    client.last_write = now = now_();
    Acknowledge(stripe, client, id.acknowledged);
    if (id.sequence > client.acknowledged) Merge(stripe, client, receipt);
    // So that one client that never acknowledges does not push out all the others.
    while (client.bytes > max_bytes_ / 4 && client.receipts.size() > 1)
      Acknowledge(stripe, client, client.receipts.begin()->first);
    if (client.bulk_bytes > max_bulk_bytes_) GiveUpBulk(stripe, client);
  }
  if (bytes_ > max_bytes_ || bulk_bytes_ > max_bulk_bytes_ || now > first_expiry_.load())
    Shed(id.client, now);
}

void RequestLedger::Merge(Stripe& stripe, Client& client, const Receipt& receipt) {
  const auto [place, is_new] =
      client.receipts.try_emplace(receipt.id.sequence, Receipt{.id = receipt.id});
  Receipt& kept = place->second;
  if (is_new) Count(stripe, client, kReceiptBytes);
  for (const Receipt::Result& result : receipt.results) {
    auto kept_result = std::ranges::lower_bound(kept.results, result.op, {}, &Receipt::Result::op);
    if (kept_result == kept.results.end() || kept_result->op != result.op) {
      kept_result = kept.results.insert(kept_result, {result.op});
    } else if (receipt.ops_done > kept.ops_done) {
      CountResult(stripe, client, kept_result->outputs, -1);
    } else {
      continue;
    }
    CountResult(stripe, client, kept_result->outputs = result.outputs, 1);
  }
  kept.ops_done = std::max(kept.ops_done, receipt.ops_done);
  const int64_t count_before = std::ssize(kept.progress);
  for (const Receipt::Progress& part : receipt.progress) AddProgress(part, kept);
  Count(stripe, client, (std::ssize(kept.progress) - count_before) * kProgressBytes);
}

uint32_t RequestLedger::OpsDone(const RequestId& id) {
  Stripe& stripe = StripeOf(id.client);
  const MutexLock lock(stripe.mu);
  const auto client = stripe.by_id.find(id.client);
  if (client == stripe.by_id.end()) return 0;
  const auto receipt = client->second->receipts.find(id.sequence);
  return receipt == client->second->receipts.end() ? 0 : receipt->second.ops_done;
}

void RequestLedger::Acknowledge(Stripe& stripe, Client& client, uint64_t sequence) {
  client.acknowledged = std::max(client.acknowledged, sequence);
  while (!client.receipts.empty() && client.receipts.begin()->first <= sequence) {
    const Receipt& receipt = client.receipts.begin()->second;
    Count(stripe, client, -kReceiptBytes - std::ssize(receipt.progress) * kProgressBytes);
    for (const Receipt::Result& result : receipt.results)
      CountResult(stripe, client, result.outputs, -1);
    client.receipts.erase(client.receipts.begin());
  }
}

void RequestLedger::Count(Stripe& stripe, Client& client, int64_t bytes) {
  if (bytes == 0) return;
  client.bytes += bytes;
  bytes_ += bytes;
  stripe.memory.Resize(stripe.memory.bytes() + bytes);
}

void RequestLedger::CountResult(Stripe& stripe, Client& client, const Outputs& outputs, int sign) {
  const int64_t bytes = KeptBytes(outputs);
  Count(stripe, client, sign * (kResultBytes + (bytes < kMinBulkBytes ? bytes : 0)));
  if (bytes < kMinBulkBytes) return;
  if (client.bulk_bytes == 0) {
    client.bulk_place = next_bulk_place_++;
    stripe.with_bulk.emplace(client.bulk_place, &client);
  }
  client.bulk_bytes += sign * bytes;
  bulk_bytes_ += sign * bytes;
  if (client.bulk_bytes == 0) stripe.with_bulk.erase(client.bulk_place);
}

void RequestLedger::GiveUpBulk(Stripe& stripe, Client& client) {
  for (auto& [sequence, receipt] : client.receipts) {
    for (Receipt::Result& result : receipt.results) {
      if (KeptBytes(result.outputs) < kMinBulkBytes) continue;
      CountResult(stripe, client, std::exchange(result.outputs, {}), -1);
      CountResult(stripe, client, result.outputs, 1);
    }
  }
}

void RequestLedger::DropOldest(Stripe& stripe) {
  Client& oldest = stripe.clients.front();
  GiveUpBulk(stripe, oldest);
  Count(stripe, oldest, -oldest.bytes);
  stripe.by_id.erase(oldest.id);
  stripe.clients.pop_front();
}

void RequestLedger::Shed(absl::string_view kept,
                         Clock::time_point now) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  std::vector<std::unique_lock<Mutex>> locks;
  for (Stripe& stripe : stripes_) locks.emplace_back(stripe.mu);
  const auto first_bulk_place = [](const Stripe& stripe) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return stripe.with_bulk.empty() ? UINT64_MAX : stripe.with_bulk.begin()->first;
  };
  while (bulk_bytes_ > max_bulk_bytes_) {
    Stripe& stripe = *std::ranges::min_element(stripes_, {}, first_bulk_place);
    GiveUpBulk(stripe, *stripe.with_bulk.begin()->second);
  }
  const auto first_write = [&](const Stripe& stripe) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const bool has_none = stripe.clients.empty() || stripe.clients.front().id == kept;
    return has_none ? Clock::time_point::max() : stripe.clients.front().last_write;
  };
  while (true) {
    Stripe& stripe = *std::ranges::min_element(stripes_, {}, first_write);
    const Clock::time_point written = first_write(stripe);
    first_expiry_ = std::min(written, now) + 2 * kRetryWindow;
    const bool has_expired = now > first_expiry_.load();
    if (written == Clock::time_point::max() || (!has_expired && bytes_ <= max_bytes_)) return;
    if (!has_expired) forgotten_until_ = std::max(forgotten_until_.load(), written);
    DropOldest(stripe);
  }
}

void RequestLedger::NoteForgotten(Clock::duration ago) {
  const MutexLock lock(stripes_.front().mu);  // Keeps Shed out.
  forgotten_until_ = std::max(forgotten_until_.load(), now_() - ago);
}

void RequestLedger::Clear() {
  for (Stripe& stripe : stripes_) {
    const MutexLock lock(stripe.mu);
    while (!stripe.clients.empty()) DropOldest(stripe);
  }
}

RequestLedger::Contents RequestLedger::contents() const {
  // Whoever adds these receipts again must get the clients in the same order of age.
  std::vector<std::pair<Clock::time_point, Receipt>> dated;
  for (const Stripe& stripe : stripes_) {
    const MutexLock lock(stripe.mu);
    for (const Client& client : stripe.clients) {
      if (now_() - client.last_write > 2 * kRetryWindow) continue;
      for (const auto& [sequence, receipt] : client.receipts)
        dated.emplace_back(client.last_write, receipt).second.id.acknowledged = client.acknowledged;
    }
  }
  std::ranges::stable_sort(dated, {}, [](const auto& each) { return each.first; });
  Contents contents;
  for (auto& [written, receipt] : dated) contents.receipts.push_back(std::move(receipt));
  // Read last, so that it covers any client that was dropped meanwhile.
  if (const Clock::time_point until = forgotten_until_; until != Clock::time_point::min())
    contents.forgotten_ago = now_() - until;
  return contents;
}

}  // namespace tensoryard
