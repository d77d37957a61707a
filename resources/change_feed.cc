#include "resources/change_feed.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "resources/catalog.h"

namespace tensoryard {
namespace {

int64_t BytesOf(const ChangeFeed::Event& event) {
  constexpr int64_t kAllocationBytes = 192;
  return sizeof(event) + kAllocationBytes + event.handle.container.size() +
         event.handle.name.size() + event.keys.HeldBytes();
}

}  // namespace

absl::StatusOr<ChangeFeed::Position> ChangeFeed::Position::Parse(absl::string_view text) {
  absl::string_view numbers = text;
  Position position = {.is_torn = absl::ConsumeSuffix(&numbers, "+")};
  const std::vector<absl::string_view> parts = absl::StrSplit(numbers, absl::MaxSplits('-', 3));
  if (parts.size() == 3 && absl::SimpleHexAtoi(parts[0], &position.history) &&
      absl::SimpleAtoi(parts[1], &position.event) && absl::SimpleAtoi(parts[2], &position.key)) {
    return position;
  }
  return Invalid("a position must be one that the feed has given, got %s", Quote(text));
}

std::string ChangeFeed::Position::ToString() const {
  return absl::StrCat(absl::Hex(history), "-", event, "-", key, is_torn ? "+" : "");
}

ChangeFeed::ChangeFeed(MemoryBudget& budget)
    : budget_(budget),
      max_bytes_(std::min<int64_t>(budget.limit() / 16, 1 << 30)),
      memory_(&budget) {}

void ChangeFeed::Record(const Change& change) {
  if (!has_logs_) return;
  if (const auto* update = dynamic_cast<const Catalog::Update*>(change.effect.get())) {
    // An update of several names, such as a restore, must reach a copy whole, as a transaction
    // must.
    const auto is_named = [](const EntryPtr& entry) { return entry->handle.scope == 0; };
    const bool is_several = update->is_rename ||
                            std::ranges::count_if(update->added, is_named) > 1 ||
                            std::ranges::count_if(update->removed, is_named) > 1;
    absl::flat_hash_set<std::pair<absl::string_view, absl::string_view>> bound;
    for (const EntryPtr& entry : update->added) {
      if (entry->handle.scope != 0 || !IsFollowed(entry->handle.container)) continue;
      bound.emplace(entry->handle.name, entry->handle.kind);
      Add(*entry->resource, entry->handle, Type::kChanged, {}, is_several);
    }
    for (const EntryPtr& entry : update->removed) {
      if (entry->handle.scope != 0 || bound.contains({entry->handle.name, entry->handle.kind}))
        continue;
      Add(*entry->resource, entry->handle, Type::kDeleted, {}, is_several);
    }
    return;
  }
  const auto* resource = dynamic_cast<const Resource*>(change.target.get());
  if (resource == nullptr || !resource->is_published() || !IsFollowed(resource->container()))
    return;
  const std::optional<Resource::KeyChange> keys = resource->KeysOf(*change.effect);
  const bool is_in_transaction = change.is_in_transaction && IsCopiedByMirrors(resource->kind());
  if (!keys) return Add(*resource, resource->handle(), Type::kWritten, {}, is_in_transaction);
  if (keys->keys.size() == 0) return;
  // Copy the keys: they may be a view that would keep a much larger buffer alive.
  Add(*resource, resource->handle(), keys->are_removed ? Type::kRemoved : Type::kStored,
      keys->keys.Clone().value(), is_in_transaction);
}

bool ChangeFeed::IsFollowed(absl::string_view container) {
  const MutexLock lock(mu_);
  ForgetIdle();
  return logs_.contains(container);
}

void ChangeFeed::Add(const Resource& resource, Handle name, Type type, const Tensor& keys,
                     bool is_in_transaction) {
  name.incarnation = 0;
  auto event = std::make_shared<const Event>(
      Event{type, std::move(name), resource.generation(), keys, is_in_transaction});
  const MutexLock lock(mu_);
  const auto found = logs_.find(resource.container());
  if (found == logs_.end()) return;
  const bool has_room = budget_.used() + BytesOf(*event) <= budget_.limit();
  const int64_t most =
      has_room ? max_bytes_ : std::min(max_bytes_, std::max(bytes_, budget_.spare() / 4));
  found->second.bytes += BytesOf(*event);
  bytes_ += BytesOf(*event);
  if (is_in_transaction)
    found->second.last_transaction = found->second.first + std::ssize(found->second.events);
  found->second.events.push_back(std::move(event));
  while (bytes_ > most) {
    // Drop events from the largest log, so that a busy container does not evict a quiet one's.
    const auto bytes_of = [](const auto& each) { return each.second.bytes; };
    Log& largest = std::ranges::max_element(logs_, {}, bytes_of)->second;
    for (const int64_t goal = largest.bytes - largest.bytes / 64; largest.bytes >= goal;
         ++largest.first) {
      largest.bytes -= BytesOf(*largest.events.front());
      bytes_ -= BytesOf(*largest.events.front());
      largest.events.pop_front();
    }
  }
  memory_.Resize(bytes_);
}

void ChangeFeed::ForgetIdle() {
  const Instant now = Now();
  if (now < next_idle_check_) return;
  next_idle_check_ = now + std::chrono::minutes(1);
  for (auto next = logs_.begin(); next != logs_.end();) {
    const auto log = next++;
    if (log->second.last_read + kIdleLife > now) continue;
    bytes_ -= log->second.bytes;
    logs_.erase(log);
  }
  has_logs_ = !logs_.empty();
  memory_.Resize(bytes_);
}

bool ChangeFeed::HasTransactionFrom(const std::string& container, const Position& position) {
  const MutexLock lock(mu_);
  const auto found = logs_.find(container);
  return found != logs_.end() && found->second.last_transaction >= position.event;
}

void ChangeFeed::Clear() {
  const MutexLock lock(mu_);
  logs_.clear();
  has_logs_ = false;
  memory_.Resize(bytes_ = 0);
}

absl::StatusOr<ChangeFeed::Position> ChangeFeed::Follow(const std::string& container) {
  const MutexLock lock(mu_);
  ForgetIdle();
  if (logs_.size() >= kMaxContainers && !logs_.contains(container)) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "the daemon keeps the changes of at most %d containers, and that many have been "
                 "followed within the last hour",
                 kMaxContainers);
  }
  Log& log = logs_[container];
  log.last_read = Now();
  has_logs_ = true;
  return Position{log.history, log.first + std::ssize(log.events)};
}

absl::StatusOr<ChangeFeed::Events> ChangeFeed::Read(const std::string& container,
                                                    const Position& position, size_t limit) {
  const auto too_old = [&](const std::string& reason) {
    return Error(absl::StatusCode::kOutOfRange,
                 "position %s is too old: %s; take a new position, then copy the container again",
                 position.ToString(), reason);
  };
  const MutexLock lock(mu_);
  const auto found = logs_.find(container);
  if (found == logs_.end() || found->second.history != position.history) {
    return too_old(
        "the daemon has restarted or handed slots over since, nobody has followed this container "
        "for an hour, or it is another container's");
  }
  Log& log = found->second;
  log.last_read = Now();
  if (position.event < log.first) {
    return too_old(absl::StrCat("the daemon keeps only ", FormatBytes(max_bytes_),
                                " of changes, or less at its memory limit"));
  }
  const int64_t skipped = position.event - log.first;
  const int64_t left = std::ssize(log.events) - skipped;
  if (left < 0 ||
      (position.key > 0 && (left == 0 || position.key >= log.events[skipped]->keys.shape()[0]))) {
    return Invalid("a position must be one that the feed has given, got %s",
                   Quote(position.ToString()));
  }
  const auto begin = log.events.begin() + skipped;
  const int64_t count = std::min<int64_t>(left, limit);
  return Events{position, {begin, begin + count}, count == left};
}

}  // namespace tensoryard
