#include "resources/durability/durable_log.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/await.h"
#include "base/text.h"
#include "resources/durability/group_record.h"

namespace tensoryard {
namespace {

constexpr std::chrono::seconds kStallLimit(60);

// Fails if the group would change the shared state of a closed container.
absl::Status CheckOpen(absl::Span<const Change> changes, const GroupSummary& summary,
                       const Catalog& catalog) {
  if (!catalog.has_closed() || !summary.is_visible) return absl::OkStatus();
  if (const Catalog::Update* update = summary.update) {
    const auto is_named = [](const EntryPtr& entry) { return entry->handle.scope == 0; };
    const bool changes_names = std::ranges::any_of(update->added, is_named) ||
                               std::ranges::any_of(update->removed, is_named);
    if (update->applies_when_closed || !changes_names) return absl::OkStatus();
  }
  const auto applies = [](const Change& change) { return change.effect->applies_when_closed; };
  if (std::ranges::all_of(changes, applies)) return absl::OkStatus();
  return catalog.CheckOpen(*summary.container);
}

// An entry that writes nothing, and gives `done` the error `cause`.
storage::Journal::Entry Refusal(Callback<absl::StatusOr<uint64_t>> done, absl::Status cause) {
  return {.done = [done = std::move(done), cause = std::move(cause)](const auto&) { done(cause); }};
}

}  // namespace

DurableLog::Tail::Tail(DurableLog& log, std::string container, Purpose purpose)
    : log_(log), container_(std::move(container)), purpose_(purpose), spool_(NewId()) {
  const MutexLock lock(log_.mu_);
  ++log_.tail_count_;
  start_ = log_.journal_.load()->state().last;
  renewed_ = Now();
  log_.tails_.push_back(this);
}

DurableLog::Tail::~Tail() {
  const MutexLock lock(log_.mu_);
  log_.tails_.remove(this);
  --log_.tail_count_;
}

absl::Status DurableLog::Tail::Renew() {
  const MutexLock lock(log_.mu_);
  renewed_ = Now();
  return status_;
}

void DurableLog::Tail::StopSpooling() {
  const MutexLock lock(log_.mu_);
  is_spooling_ = false;
}

void DurableLog::Start(const Catalog& catalog, storage::Journal& journal) {
  catalog_ = &catalog;
  journal_ = &journal;
}

void DurableLog::Append(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
                        Callback<absl::StatusOr<uint64_t>> done) {
  storage::Journal* journal = journal_;
  if (journal == nullptr) return done(0);
  storage::Journal::Entry entry = Prepare(changes, receipts, std::move(done));
  entry.pieces.empty() ? entry.done(0) : journal->AppendOnThisThread(std::move(entry));
}

storage::Journal::Entry DurableLog::Prepare(absl::Span<const Change> changes,
                                            absl::Span<const Receipt> receipts,
                                            Callback<absl::StatusOr<uint64_t>> done) {
  if (journal_ == nullptr) return {.done = std::move(done)};
  const GroupSummary summary = Summarize(changes, *catalog_);
  if (summary.drops) ++drop_count_;
  if (summary.container == nullptr) return {.done = std::move(done)};
  if (absl::Status closed = CheckOpen(changes, summary, *catalog_); !closed.ok())
    return Refusal(std::move(done), std::move(closed));
  const std::string& container = *summary.container;
  // Read the spool before the durability, because a raise sets the durability before it ends its
  // spool.
  const Spool spool = SpoolOf(container);
  // A restore gives each resource the name, and so the shard, under which a backup first has it.
  if (spool.id != 0 && summary.update != nullptr && summary.update->is_rename) {
    return Refusal(
        std::move(done),
        absl::UnavailableError(
            "the table cannot be renamed during a backup or a snapshot of its container"));
  }
  const Durability durability = catalog_->DurabilityOf(container);
  const bool has_settings = summary.update != nullptr && summary.update->settings;
  const bool is_spooled = durability == Durability::kMemory && !has_settings && !container.empty();
  if (is_spooled && spool.id == 0) return {.done = std::move(done)};

  const auto record = std::make_shared<RecordBuilder>(budget_, container);
  if (is_spooled) record->header().set_spool(spool.id);
  AddGroup(changes, receipts, *catalog_, *record);
  repeated_bytes_ += summary.repeated_bytes;

  auto finish = [this, record, is_optional = is_spooled && !spool.is_required,
                 done = std::move(done)](absl::StatusOr<uint64_t> position) {
    const std::string& container = record->header().container();
    // Otherwise a variable would see its tensors as shared, and copy them.
    record->ReleaseTensors();
    if (!position.ok() && is_optional) {
      BreakSpool(container, position.status());
      position = 0;
    }
    done(position.ok() ? position : Annotate(position, "container " + Quote(container)));
  };
  absl::StatusOr<std::vector<absl::string_view>> pieces = record->Finish();
  if (!pieces.ok()) return Refusal(std::move(finish), pieces.status());
  return {.pieces = *std::move(pieces),
          .sync = has_settings || (durability == Durability::kSync && summary.is_visible),
          .frees_space = !summary.adds,
          .done = std::move(finish)};
}

absl::StatusOr<uint64_t> DurableLog::AppendSent(absl::Span<const Sent> records,
                                                const StreamPosition& position) {
  storage::Journal::Entry entry = {.frees_space = true};
  for (const auto& [header, bytes] : records) {
    if (!header->dropped().empty()) ++drop_count_;
    const Durability durability = header->container().empty()
                                      ? Durability::kSync
                                      : catalog_->DurabilityOf(header->container());
    if (durability == Durability::kMemory) continue;
    entry.pieces.push_back(bytes);
    entry.sync |= durability == Durability::kSync;
    entry.frees_space &= header->changes().empty() && header->bindings().empty();
  }
  if (entry.pieces.empty() && !records.empty()) return 0;
  const std::string last_record = EncodePosition(position, catalog_->default_durability());
  entry.pieces.emplace_back(last_record);
  return Await<absl::StatusOr<uint64_t>>([&](const auto& done) {
    entry.done = done;
    Submit(std::move(entry));
  });
}

DurableLog::Spool DurableLog::SpoolOf(const std::string& container) const {
  if (tail_count_ == 0) return {};
  const MutexLock lock(mu_);
  Spool spool;
  for (const Tail* tail : tails_) {
    if (tail->container_ != container || !tail->is_spooling_) continue;
    spool = {tail->spool_, tail->purpose_ == Tail::Purpose::kRaise};
    if (spool.is_required) break;
  }
  return spool;
}

void DurableLog::BreakSpool(const std::string& container, const absl::Status& cause) {
  const MutexLock lock(mu_);
  for (Tail* tail : tails_) {
    if (tail->container_ != container || !tail->is_spooling_ ||
        tail->purpose_ != Tail::Purpose::kBackup) {
      continue;
    }
    tail->is_spooling_ = false;
    tail->status_ = Error(absl::StatusCode::kAborted,
                          "the writes during the backup could not be kept: %s", cause.message());
  }
}

std::map<std::string, uint64_t> DurableLog::Raising() const {
  const MutexLock lock(mu_);
  std::map<std::string, uint64_t> spools;
  for (const Tail* tail : tails_) {
    if (tail->purpose_ == Tail::Purpose::kRaise) spools[tail->container_] = tail->spool_;
  }
  return spools;
}

uint64_t DurableLog::TrimLimit(uint64_t needed_through) {
  const MutexLock lock(mu_);
  uint64_t limit = UINT64_MAX;
  for (Tail* tail : tails_) {
    if (tail->purpose_ != Tail::Purpose::kBackup) continue;
    if (Now() - tail->renewed_ > kStallLimit) {
      tail->is_spooling_ = false;
      tail->status_ = Error(absl::StatusCode::kAborted, "the backup was not read for %d seconds",
                            kStallLimit.count());
    }
    if (tail->start_ < needed_through) {
      tail->is_spooling_ = false;
      tail->status_ =
          absl::AbortedError("the daemon's disk has no room for the writes during the backup");
    }
    if (tail->status_.ok()) limit = std::min(limit, tail->start_);
  }
  return limit;
}

}  // namespace tensoryard
