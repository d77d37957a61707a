#include "resources/durability/effect_stream.h"

#include <algorithm>

#include "base/await.h"
#include "base/text.h"
#include "resources/durability/durable_log.h"
#include "resources/durability/group_record.h"

namespace tensoryard {
namespace {

constexpr std::chrono::minutes kReaderMemory(1);
constexpr std::chrono::minutes kLongestRestart(10);
// A record that changes nothing: a header of length 0.
constexpr absl::string_view kEmptyRecord("\0\0\0\0", 4);

absl::Status NotLeading() {
  return absl::UnavailableError("this daemon is not its shard's primary");
}

}  // namespace

struct EffectStream::Numbered {
  Item item;
  bool is_journaled = false;
  bool is_write = false;        // Whether it changes stored data.
  std::string position_record;  // The end of its journal entry.
  Callback<absl::StatusOr<uint64_t>> done;
  std::optional<absl::Status> outcome;
};

EffectStream::Reader::~Reader() {
  stream_.Advance([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    stream_.readers_.remove(this);
    stream_.reader_seen_ = Now();
  });
}

absl::StatusOr<std::vector<EffectStream::ItemPtr>> EffectStream::Reader::Read(int64_t max_bytes,
                                                                              Instant until,
                                                                              uint64_t awaited) {
  const MutexLock lock(stream_.mu_);
  while (status_.ok() && (read_ == stream_.last_item_.sequence || acknowledged_ < awaited) &&
         Now() < until)
    stream_.added_.wait_until(stream_.mu_, until);
  TY_RETURN_IF_ERROR(status_);
  std::vector<ItemPtr> items;
  if (acknowledged_ < awaited) return items;
  for (; read_ < stream_.last_item_.sequence && max_bytes > 0; ++read_) {
    items.push_back(stream_.items_[read_ - stream_.before_.sequence]);
    max_bytes -= std::ssize(items.back()->record) + kItemBytes;
  }
  return items;
}

void EffectStream::Reader::Acknowledge(uint64_t sequence) {
  stream_.Advance([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    acknowledged_ = std::clamp(sequence, acknowledged_, read_);
    if (read_ < stream_.last_item_.sequence) stream_.added_.notify_all();
  });
}

uint64_t EffectStream::Reader::SetRequired(bool is_required) {
  uint64_t last = 0;
  stream_.Advance([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    is_required_ = is_required;
    if (is_required) stream_.return_expected_until_ = {};
    last = stream_.last_numbered_.sequence;
  });
  return last;
}

void EffectStream::Reader::Close() {
  const MutexLock lock(stream_.mu_);
  status_.Update(absl::CancelledError("the stream was closed"));
  stream_.added_.notify_all();
}

uint64_t EffectStream::Reader::read_through() const {
  const MutexLock lock(stream_.mu_);
  return read_;
}

uint64_t EffectStream::Reader::acknowledged() const {
  const MutexLock lock(stream_.mu_);
  return acknowledged_;
}

Instant::duration EffectStream::Reader::lag() const {
  const MutexLock lock(stream_.mu_);
  if (!status_.ok() || acknowledged_ < stream_.before_.sequence) return Instant::duration::max();
  if (acknowledged_ == stream_.last_item_.sequence) return {};
  return Now() - stream_.items_[acknowledged_ - stream_.before_.sequence]->added;
}

EffectStream::EffectStream(MemoryBudget& budget, DurableLog& log, int64_t max_bytes)
    : budget_(budget),
      log_(log),
      max_bytes_(max_bytes),
      spare_bytes_(std::min<int64_t>(max_bytes / 8, 64 << 20)),
      memory_(&budget) {}

void EffectStream::Start(const Catalog& catalog, StreamPosition recovered) {
  const MutexLock lock(mu_);
  before_ = last_item_ = last_numbered_ = acknowledged_ = recovered;
  catalog_ = &catalog;
}

void EffectStream::Lead(uint64_t term, bool waits) {
  const MutexLock lock(mu_);
  role_ = Role::kLeading;
  history_ = NewId();
  term_ = term;
  waits_ = waits;
  reader_seen_ = Now();
  if (memory_since_ == kLacksMemory) memory_since_ = last_item_.sequence + 1;
}

void EffectStream::FinishWrites(Instant deadline) {
  const MutexLock lock(mu_);
  is_finishing_ = role_ == Role::kLeading;
  while (is_finishing_ && Replicated() < last_numbered_.sequence && Now() < deadline)
    added_.wait_for(mu_, std::chrono::milliseconds(1));
}

void EffectStream::StopLeading() {
  Advance([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    role_ = Role::kNone;
    is_finishing_ = holds_refusals_ = false;
    for (Refusal& refusal : refusals_) refusal.cause = NotLeading();
    for (Reader* reader : readers_) reader->status_.Update(NotLeading());
    readers_.clear();
    added_.notify_all();
  });
}

void EffectStream::HoldRefusals(bool holds) {
  Advance([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { holds_refusals_ = holds; });
}

bool EffectStream::has_refusals() const {
  const MutexLock lock(mu_);
  return !refusals_.empty();
}

void EffectStream::Follow(StreamPosition position) {
  const MutexLock lock(mu_);
  role_ = Role::kFollowing;
  if (position.history != 0 && position.IsAt(last_item_)) return;
  before_ = last_item_ = last_numbered_ = acknowledged_ = position;
  items_.clear();
  memory_.Resize(bytes_ = 0);
}

void EffectStream::Adopt(ItemPtr item) {
  const MutexLock lock(mu_);
  last_numbered_ = acknowledged_ = item->position;
  Add(std::move(item));
}

void EffectStream::SetLacksMemory(bool lacks) {
  const MutexLock lock(mu_);
  memory_since_ = lacks ? kLacksMemory : last_item_.sequence;
}

bool EffectStream::lacks_memory() const {
  const MutexLock lock(mu_);
  return memory_since_ == kLacksMemory;
}

bool EffectStream::SharesMemoryWith(const StreamPosition& position) const {
  const MutexLock lock(mu_);
  return position.sequence >= memory_since_;
}

StreamPosition EffectStream::position() const {
  const MutexLock lock(mu_);
  return last_numbered_;
}

StreamPosition EffectStream::acknowledged() const {
  const MutexLock lock(mu_);
  return acknowledged_;
}

void EffectStream::ExpectReader() {
  const MutexLock lock(mu_);
  reader_seen_ = Now();
}

void EffectStream::ExpectReturn() {
  const MutexLock lock(mu_);
  return_expected_until_ = Now() + kLongestRestart;
}

bool EffectStream::Keeps() const {
  return !readers_.empty() ||
         Now() < std::max(reader_seen_ + kReaderMemory, return_expected_until_);
}

std::unique_ptr<EffectStream::Reader> EffectStream::AddReader(const StreamPosition& after) {
  if (role_ != Role::kLeading) return nullptr;
  std::unique_ptr<Reader> reader(new Reader(*this, after));
  readers_.push_back(reader.get());
  return reader;
}

std::unique_ptr<EffectStream::Reader> EffectStream::OpenReader() {
  const MutexLock lock(mu_);
  return AddReader(last_item_);
}

std::unique_ptr<EffectStream::Reader> EffectStream::OpenReader(const StreamPosition& position,
                                                               bool lacks_memory) {
  const MutexLock lock(mu_);
  if (position.history == 0 || position.sequence > last_item_.sequence) return nullptr;
  if (position.sequence < before_.sequence) {
    const bool has_every_write =
        position.history == before_.history && position.sequence >= before_.last_write;
    return lacks_memory && has_every_write ? AddReader(before_) : nullptr;
  }
  const size_t count = position.sequence - before_.sequence;
  const StreamPosition& own = count == 0 ? before_ : items_[count - 1]->position;
  return position.IsAt(own) ? AddReader(own) : nullptr;
}

absl::Status EffectStream::AwaitReaders() {
  return Await<absl::Status>([this](const auto& done) {
    Advance([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const auto release = [this, done, term = term_] {
        const MutexLock lock(mu_);
        done(role_ == Role::kLeading && term_ == term ? absl::OkStatus() : NotLeading());
      };
      held_.emplace(last_numbered_.sequence, Held{release});
    });
  });
}

void EffectStream::Append(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
                          Callback<absl::StatusOr<uint64_t>> done) {
  const Catalog* catalog = catalog_;
  const GroupSummary summary = catalog == nullptr ? GroupSummary() : Summarize(changes, *catalog);
  if (summary.container == nullptr && !summary.drops)
    return log_.Append(changes, receipts, std::move(done));
  const bool has_settings = summary.update != nullptr && summary.update->settings;
  mu_.lock();
  const bool keeps = Keeps();
  const bool is_standbys_settings = role_ == Role::kFollowing && has_settings;
  mu_.unlock();
  if (is_standbys_settings) return log_.Append(changes, receipts, std::move(done));

  const std::string& container = summary.container != nullptr ? *summary.container : "";
  const auto group = std::make_shared<Numbered>();
  if (keeps) {
    RecordBuilder builder(budget_, container);
    AddGroup(changes, receipts, *catalog, builder);
    absl::StatusOr<std::string> record = builder.ToString();
    if (!record.ok()) return done(record.status());
    group->item.record = *std::move(record);
  }
  storage::Journal::Entry entry = log_.Prepare(
      changes, receipts, [this, group](const auto& outcome) { Conclude(*group, outcome); });
  group->is_journaled = !entry.pieces.empty();
  group->is_write = group->is_journaled && !container.empty() &&
                    (has_settings || catalog->DurabilityOf(container) != Durability::kMemory);

  bool is_numbered = false;
  {
    const MutexLock lock(mu_);
    if (is_finishing_ && summary.container != nullptr)
      return refusals_.push_back({std::move(done), NotLeading()});
    is_numbered = role_ == Role::kLeading && !is_finishing_;
    if (is_numbered) {
      group->done.swap(done);
      Number(changes, group);
    }
    if (is_numbered && group->is_journaled) {
      // Under the lock, so that the journal has the groups in the order of their numbers.
      entry.pieces.emplace_back(group->position_record);
      return log_.Submit(std::move(entry));
    }
  }
  if (is_numbered) return entry.done(0);
  // A group without a container only drops drafts. That needs no primary, because each daemon drops
  // the drafts of an ended term by itself.
  summary.container == nullptr ? done(0) : done(NotLeading());
}

void EffectStream::Number(absl::Span<const Change> changes,
                          const std::shared_ptr<Numbered>& group) {
  const uint64_t sequence = last_numbered_.sequence + 1;
  last_numbered_ = {history_, sequence, term_,
                    group->is_write ? sequence : last_numbered_.last_write};
  group->item.position = last_numbered_;
  if (group->is_journaled)
    group->position_record = EncodePosition(last_numbered_, catalog_.load()->default_durability());
  for (const Change& change : changes) change.effect->sequence = sequence;
  numbered_.push_back(group);
}

void EffectStream::Conclude(Numbered& group, const absl::StatusOr<uint64_t>& outcome) {
  Advance([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const StreamPosition position = group.item.position;
    group.outcome = outcome.status();
    AddConcluded();
    if (!outcome.ok() && group.is_journaled) {
      refusals_.push_back({std::move(group.done), outcome.status()});
      return;
    }
    const bool waits =
        outcome.ok() && waits_ && std::ranges::any_of(readers_, &Reader::is_required_);
    held_.emplace(waits ? position.sequence : 0,
                  Held{[done = std::move(group.done), outcome] { done(outcome); },
                       outcome.value_or(0) != 0 ? position : StreamPosition()});
  });
}

void EffectStream::AddConcluded() {
  for (; !numbered_.empty() && numbered_.front()->outcome; numbered_.pop_front()) {
    Numbered& group = *numbered_.front();
    Item& item = group.item;
    // The failed record may still be on this disk, which would then differ from the standbys'. A
    // new history keeps the two from being taken for equal.
    if (absl::IsUnknown(*group.outcome)) history_ = NewId();
    item.position.history = history_;
    if (!group.outcome->ok() || !group.is_write) item.position.last_write = last_item_.last_write;
    // Standbys get an empty record in place of one that the journal refused.
    if (!group.outcome->ok()) item.record = std::string(kEmptyRecord);
    item.added = Now();
    Add(std::make_shared<const Item>(std::move(item)));
  }
  if (numbered_.empty()) last_numbered_ = last_item_;
}

void EffectStream::Add(ItemPtr item) {
  last_item_ = item->position;
  bytes_ += std::ssize(item->record) + kItemBytes;
  items_.push_back(std::move(item));
  Trim();
  added_.notify_all();
}

void EffectStream::Trim() {
  // An item that was made while no reader was expected has no record. No reader can get past such a
  // gap, so all items are dropped.
  const bool has_gap = !items_.empty() && items_.back()->record.empty();
  // Keep extra items for an absent standby only while the resources do not need the memory.
  // A required reader that has ended is about to be counted as absent.
  const auto has_just_left = [](const Reader* reader) {
    return reader->is_required_ && !reader->status_.ok();
  };
  const bool keeps_most =
      bytes_ > spare_bytes_ &&
      (Now() < return_expected_until_ || std::ranges::any_of(readers_, has_just_left)) &&
      budget_.used() < budget_.limit() / 4 * 3;
  while (!items_.empty() && (has_gap || bytes_ > (keeps_most ? max_bytes_ : spare_bytes_))) {
    const Item& oldest = *items_.front();
    const auto needs_it = [&](const Reader* reader) {
      return reader->status_.ok() && reader->acknowledged_ < oldest.position.sequence;
    };
    // Beyond `max_bytes_` a slow reader is failed, with two exceptions: a required reader, whose
    // backlog is bounded because writers wait for it, and a single large record.
    const auto must_have_it = [&](const Reader* reader) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return needs_it(reader) &&
             (bytes_ <= max_bytes_ || items_.size() == 1 || (waits_ && reader->is_required_));
    };
    if (!has_gap && std::ranges::any_of(readers_, must_have_it)) break;
    for (Reader* reader : readers_) {
      if (!needs_it(reader)) continue;
      reader->status_ =
          Error(absl::StatusCode::kResourceExhausted,
                "it fell more than %s of writes behind, which is the --replication-buffer",
                FormatBytes(max_bytes_));
    }
    before_ = oldest.position;
    bytes_ -= std::ssize(oldest.record) + kItemBytes;
    items_.pop_front();
  }
  memory_.Resize(bytes_);
}

uint64_t EffectStream::Replicated() const {
  uint64_t replicated = last_item_.sequence;
  for (const Reader* reader : readers_) {
    if (reader->is_required_) replicated = std::min(replicated, reader->acknowledged_);
  }
  return replicated;
}

void EffectStream::Advance(absl::FunctionRef<void()> change) {
  std::vector<Release> released;
  {
    const MutexLock lock(mu_);
    change();
    for (const uint64_t through = Replicated();
         !held_.empty() && held_.begin()->first <= through;) {
      Held held = std::move(held_.extract(held_.begin()).mapped());
      if (role_ == Role::kLeading && held.stored.sequence > acknowledged_.sequence)
        acknowledged_ = held.stored;
      released.push_back(std::move(held.release));
    }
    if (!holds_refusals_ && !is_finishing_) {
      for (Refusal& refusal : std::exchange(refusals_, {}))
        released.emplace_back([refusal = std::move(refusal)] { refusal.done(refusal.cause); });
    }
    Trim();
  }
  for (const Release& release : released) release();
}

}  // namespace tensoryard
