#include "resources/durability/effect_stream.h"

#include <algorithm>

#include "resources/await.h"
#include "resources/durability/group_record.h"
#include "tensor/text.h"

namespace tensoryard {
namespace {

constexpr int64_t kItemBytes = 128;  // Apart from its record.
constexpr std::chrono::minutes kReaderMemory(1);

absl::Status NotLeading() {
  return absl::UnavailableError("this daemon is not its shard's primary");
}

}  // namespace

EffectStream::Reader::~Reader() {
  stream_.Advance([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    stream_.readers_.remove(this);
    stream_.reader_seen_ = Now();
  });
}

absl::StatusOr<std::vector<EffectStream::ItemPtr>> EffectStream::Reader::Read(int64_t max_bytes,
                                                                              Instant until) {
  const MutexLock lock(stream_.mu_);
  while (status_.ok() && read_ == stream_.last_.sequence && Now() < until)
    stream_.added_.wait_until(stream_.mu_, until);
  TY_RETURN_IF_ERROR(status_);
  std::vector<ItemPtr> items;
  for (; read_ < stream_.last_.sequence && max_bytes > 0; ++read_) {
    items.push_back(stream_.items_[read_ - stream_.before_.sequence]);
    max_bytes -= std::ssize(items.back()->record) + kItemBytes;
  }
  return items;
}

void EffectStream::Reader::Acknowledge(uint64_t sequence) {
  stream_.Advance([&] { acknowledged_ = std::clamp(sequence, acknowledged_, read_); });
}

uint64_t EffectStream::Reader::SetRequired(bool is_required) {
  uint64_t last = 0;
  stream_.Advance([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    is_required_ = is_required;
    last = stream_.last_.sequence;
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
  if (acknowledged_ == stream_.last_.sequence) return {};
  return Now() - stream_.items_[acknowledged_ - stream_.before_.sequence]->added;
}

EffectStream::EffectStream(MemoryBudget& budget, EffectLog& journal, int64_t max_bytes)
    : budget_(budget),
      journal_(journal),
      max_bytes_(max_bytes),
      spare_bytes_(std::min<int64_t>(max_bytes / 8, 64 << 20)),
      memory_(&budget) {}

void EffectStream::Start(const Catalog& catalog) { catalog_ = &catalog; }

void EffectStream::Lead(bool waits) {
  const MutexLock lock(mu_);
  role_ = Role::kLeading;
  history_ = NewId();
  waits_ = waits;
  reader_seen_ = Now();
  if (last_.history == 0) before_ = last_ = {history_, last_.sequence};
}

void EffectStream::StopLeading() {
  Advance([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    role_ = Role::kNone;
    for (Reader* reader : readers_) reader->status_.Update(NotLeading());
    readers_.clear();
    added_.notify_all();
  });
}

void EffectStream::Follow(StreamPosition position) {
  const MutexLock lock(mu_);
  role_ = Role::kFollowing;
  before_ = last_ = position;
  items_.clear();
  memory_.Resize(bytes_ = 0);
}

void EffectStream::Adopt(ItemPtr item) {
  const MutexLock lock(mu_);
  Add(std::move(item));
}

StreamPosition EffectStream::position() const {
  const MutexLock lock(mu_);
  return last_;
}

void EffectStream::ExpectReader() {
  const MutexLock lock(mu_);
  reader_seen_ = Now();
}

bool EffectStream::Keeps() const {
  return !readers_.empty() || Now() < reader_seen_ + kReaderMemory;
}

std::unique_ptr<EffectStream::Reader> EffectStream::OpenReader(
    std::optional<StreamPosition> after) {
  const MutexLock lock(mu_);
  const StreamPosition start = after.value_or(last_);
  if (role_ != Role::kLeading || start.sequence < before_.sequence ||
      start.sequence > last_.sequence)
    return nullptr;
  const size_t count = start.sequence - before_.sequence;
  if (start != (count == 0 ? before_ : items_[count - 1]->position)) return nullptr;
  std::unique_ptr<Reader> reader(new Reader(*this, start));
  readers_.push_back(reader.get());
  return reader;
}

absl::Status EffectStream::AwaitReaders() {
  return Await<absl::Status>([this](const auto& done) {
    Advance([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      held_.emplace(last_.sequence, [this, done, history = history_] {
        const MutexLock lock(mu_);
        done(role_ == Role::kLeading && history_ == history ? absl::OkStatus() : NotLeading());
      });
    });
  });
}

void EffectStream::Append(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
                          Callback<absl::StatusOr<uint64_t>> done) {
  const Catalog* catalog = catalog_;
  const GroupSummary summary = catalog == nullptr ? GroupSummary() : Summarize(changes, *catalog);
  if (summary.container == nullptr && !summary.drops)
    return journal_.Append(changes, receipts, std::move(done));
  Role role = Role::kNone;
  bool keeps = false;
  {
    const MutexLock lock(mu_);
    role = role_;
    keeps = Keeps();
  }
  if (role != Role::kLeading) {
    // Every daemon drops the drafts of a history that has ended by itself.
    const bool may_pass =
        summary.container == nullptr ||
        (role == Role::kFollowing && summary.update != nullptr && summary.update->settings);
    return may_pass ? journal_.Append(changes, receipts, std::move(done)) : done(NotLeading());
  }

  const auto item = std::make_shared<Item>();
  if (keeps) {
    RecordBuilder builder(budget_, summary.container != nullptr ? *summary.container : "");
    AddGroup(changes, receipts, *catalog, builder);
    absl::StatusOr<std::string> record = builder.ToString();
    if (!record.ok()) return done(record.status());
    item->record = *std::move(record);
  }
  // The journal comes first, so that no standby gets what it refuses.
  journal_.Append(changes, receipts,
                  [=, this, done = std::move(done)](absl::StatusOr<uint64_t> position) {
                    if (!position.ok()) return done(std::move(position));
                    {
                      const MutexLock lock(mu_);
                      item->position = {history_, last_.sequence + 1};
                      for (const Change& change : changes)
                        change.effect->sequence = item->position.sequence;
                      Add(item);
                      if (waits_ && Replicated() < last_.sequence) {
                        held_.emplace(last_.sequence, [done, position] { done(position); });
                        return;
                      }
                    }
                    done(std::move(position));
                  });
}

void EffectStream::Add(ItemPtr item) {
  last_ = item->position;
  bytes_ += std::ssize(item->record) + kItemBytes;
  items_.push_back(std::move(item));
  Trim();
  added_.notify_all();
}

void EffectStream::Trim() {
  // One that was made while nobody was expected has no record, and so leaves a gap.
  const bool has_gap = !items_.empty() && items_.back()->record.empty();
  while (!items_.empty() && (has_gap || bytes_ > spare_bytes_)) {
    const Item& oldest = *items_.front();
    const auto needs_it = [&](const Reader* reader) {
      return reader->status_.ok() && reader->acknowledged_ < oldest.position.sequence;
    };
    // Writers that wait for a reader bound its share by themselves, and one record may be large.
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
  uint64_t replicated = last_.sequence;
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
    for (const uint64_t through = Replicated(); !held_.empty() && held_.begin()->first <= through;)
      released.push_back(std::move(held_.extract(held_.begin()).mapped()));
    Trim();
  }
  for (const Release& release : released) release();
}

}  // namespace tensoryard
