#include "storage/journal.h"

#include <fcntl.h>

#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "base/await.h"
#include "base/log.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard::storage {
namespace {

// Synced writes up to this size are worth padding the journal for.
constexpr int64_t kSmallWriteBytes = 8 << 10;
using std::chrono::milliseconds;

// One thread can write while another syncs and a third runs callbacks. Any thread does any job, so
// an entry needs no hand-over between threads.
constexpr int kThreadCount = 3;
constexpr milliseconds kTick(100);
// A record is promised to be synced within a second. This delay plus one kTick leaves the disk half
// of that second.
constexpr milliseconds kSyncDelay(400);
constexpr milliseconds kRepairDelay(500);

int64_t BytesOf(const Journal::Entry& entry) {
  int64_t bytes = 0;
  for (const absl::string_view piece : entry.pieces) bytes += piece.size();
  return bytes;
}

}  // namespace

Journal::Journal(const DataFolder& folder, Database& database, JournalFiles& files,
                 const DiskRoom& room, uint64_t last, uint64_t synced)
    : folder_(folder),
      database_(database),
      files_(files),
      room_(room),
      state_{.last = last},
      mark_{.written = last, .synced = synced} {}

absl::StatusOr<std::unique_ptr<Journal>> Journal::Start(const DataFolder& folder,
                                                        Database& database, JournalFiles& files,
                                                        const DiskRoom& room, uint64_t last,
                                                        uint64_t synced) {
  std::unique_ptr<Journal> journal(new Journal(folder, database, files, room, last, synced));
  {
    const MutexLock lock(journal->mu_);
    if (const absl::Status status = journal->Repair(); !status.ok()) {
      if (!absl::IsResourceExhausted(status)) return status;
      journal->Fail(status);
    }
  }
  for (int i = 0; i < kThreadCount; ++i) journal->threads_.emplace_back(&Journal::Work, &*journal);
  return journal;
}

Journal::~Journal() {
  if (threads_.empty()) return;
  const absl::Status synced = Sync();
  {
    const MutexLock lock(mu_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  if (synced.ok()) mark_file_.Sync().IgnoreError();
}

void Journal::Append(Entry entry) {
  {
    const MutexLock lock(mu_);
    queue_.push_back(std::move(entry));
    if (writing_) return;
  }
  changed_.notify_one();
}

void Journal::AppendOnThisThread(Entry entry) {
  const MutexLock lock(mu_);
  queue_.push_back(std::move(entry));
  if (writing_) return;
  if (queue_.size() > 1) return changed_.notify_one();
  Deliver(WriteQueue());
}

absl::Status Journal::EndSegment() {
  const auto append = [this](const auto& done) { Append({.ends_segment = true, .done = done}); };
  return Await<absl::StatusOr<uint64_t>>(append).status();
}

absl::Status Journal::Sync() {
  const auto append = [this](const auto& done) { Append({.sync = true, .done = done}); };
  return Await<absl::StatusOr<uint64_t>>(append).status();
}

void Journal::Checkpointed(const State& began) {
  const MutexLock lock(mu_);
  if (!began.needs_checkpoint || began.failures != state_.failures) return;
  state_.needs_checkpoint = false;
  mark_.written = mark_.synced = state_.last;
  NoteProblem(absl::OkStatus());
}

Journal::State Journal::state() const {
  const MutexLock lock(mu_);
  State state = state_;
  state.synced = mark_.synced;
  state.refusal = Refusal();
  return state;
}

absl::Status Journal::CheckWritable() const {
  int64_t bytes = 0;
  {
    const MutexLock lock(mu_);
    TY_RETURN_IF_ERROR(Refusal());
    if (Now() < refused_at_ + std::chrono::minutes(1)) bytes = refused_bytes_;
  }
  return room_.Check(bytes, /*frees_space=*/false);
}

bool Journal::CanWrite() const { return !queue_.empty() && !writing_; }

bool Journal::CanSync() const {
  return !syncing_ && (!awaiting_sync_.empty() || Now() >= sync_due_);
}

bool Journal::CanRepair() const {
  return !error_.ok() && !writing_ && !syncing_ && !repairing_ && !storing_mark_ && !stopping_ &&
         Now() >= repair_due_;
}

void Journal::Work() {
  const MutexLock lock(mu_);
  while (true) {
    std::vector<Outcome> finished;
    if (CanSync()) {
      if (CanWrite()) changed_.notify_one();
      finished = SyncWritten();
    } else if (CanRepair()) {
      if (CanWrite()) changed_.notify_one();
      if (const absl::Status status = Repair(); !status.ok()) error_ = status;
    } else if (CanWrite()) {
      finished = WriteQueue();
    } else if (stopping_) {
      return;
    } else {
      changed_.wait_for(mu_, kTick);
      if (error_.ok()) Fail(database_.BackgroundError());
    }
    if (!finished.empty()) Deliver(std::move(finished));
  }
}

void Journal::Deliver(std::vector<Outcome> finished) {
  const bool has_work = CanWrite() || CanSync();
  mu_.unlock();
  if (has_work) changed_.notify_one();
  for (Outcome& outcome : finished) outcome.entry.done(std::move(outcome.position));
  finished.clear();
  mu_.lock();
}

std::vector<Journal::Outcome> Journal::WriteQueue() {
  if (error_.ok()) Fail(database_.BackgroundError());
  const absl::Status refusal = Refusal();
  const absl::Status sync_refusal = error_.ok() ? absl::OkStatus() : refusal;
  uint64_t last = state_.last;
  std::vector<Outcome> outcomes;
  for (Entry& entry : queue_) outcomes.push_back({std::move(entry), last});
  queue_.clear();
  writing_ = true;
  mu_.unlock();

  int64_t bytes = 0;
  for (const Outcome& outcome : outcomes) bytes += BytesOf(outcome.entry);
  const bool all_fit = bytes == 0 || room_.Check(bytes, /*frees_space=*/false).ok();
  bytes = 0;
  std::vector<JournalFiles::Record> records;
  bool ends_segment = false;
  std::optional<absl::Status> problem;
  int64_t refused_bytes = 0;
  for (auto& [entry, position] : outcomes) {
    absl::Status status = entry.pieces.empty() ? sync_refusal : refusal;
    if (status.ok() && !all_fit && !entry.pieces.empty()) {
      status = room_.Check(bytes + BytesOf(entry), entry.frees_space);
      if (!status.ok()) refused_bytes = BytesOf(entry);
    }
    if (!entry.pieces.empty() && (!status.ok() || !entry.frees_space)) problem = status;
    ends_segment |= status.ok() && entry.ends_segment;
    if (!status.ok()) {
      position = std::move(status);
    } else if (!entry.pieces.empty()) {
      position = ++last;
      records.push_back({last, entry.pieces});
      bytes += BytesOf(entry);
    }
  }
  absl::Status written = records.empty() ? absl::OkStatus() : files_.Append(records);
  const auto awaits_sync = [](const Outcome& outcome) { return outcome.entry.sync; };
  if (written.ok() && bytes > 0 && bytes <= kSmallWriteBytes && all_fit &&
      std::ranges::any_of(outcomes, awaits_sync))
    files_.Pad();
  const JournalFiles::End end = records.empty() ? JournalFiles::End() : files_.end();
  if (written.ok() && ends_segment) written = files_.StartSegment(last + 1);

  mu_.lock();
  if (problem) NoteProblem(*problem);
  if (refused_bytes > 0) {
    refused_bytes_ = refused_bytes;
    refused_at_ = Now();
  }
  state_.last = last;
  state_.bytes += bytes;
  Fail(written);
  const bool is_written = error_.ok();  // A sync may have failed meanwhile, too.
  if (is_written && !records.empty()) {
    mark_.written = last;
    mark_.end = end;
    sync_due_ = std::min(sync_due_, Now() + kSyncDelay);
    StoreMark();
  }
  std::vector<Outcome> finished;
  for (Outcome& outcome : outcomes) {
    if (!is_written && outcome.position.ok()) FailWritten(outcome);
    const bool waits = outcome.position.ok() && outcome.entry.sync;
    (waits ? awaiting_sync_ : finished).push_back(std::move(outcome));
  }
  writing_ = false;
  return finished;
}

std::vector<Journal::Outcome> Journal::SyncWritten() {
  std::vector<Outcome> outcomes = std::exchange(awaiting_sync_, {});
  sync_due_ = kNever;
  const uint64_t written = mark_.written;
  syncing_ = true;
  if (error_.ok() && written > mark_.synced) {
    mu_.unlock();
    const absl::Status status = files_.Sync();
    mu_.lock();
    ++state_.syncs;
    Fail(status);
  }
  if (error_.ok()) {
    mark_.synced = written;
    StoreMark();
  } else {
    for (Outcome& outcome : outcomes) FailWritten(outcome);
  }
  syncing_ = false;
  return outcomes;
}

void Journal::StoreMark() {
  mark_is_stale_ = true;
  if (std::exchange(storing_mark_, true)) return;
  while (std::exchange(mark_is_stale_, false)) {
    const JournalMark mark = mark_;
    mu_.unlock();
    mark_file_.Write(mark.Encode()).IgnoreError();  // An old mark is never wrong.
    mu_.lock();
  }
  storing_mark_ = false;
}

void Journal::Fail(const absl::Status& error) {
  if (error.ok() || !error_.ok()) return;
  error_ = error;
  ++state_.failures;
  repair_due_ = Now();
  NoteProblem(Refusal());
}

void Journal::FailWritten(Outcome& outcome) {
  if (outcome.entry.pieces.empty()) {
    outcome.position = Refusal();
    return;
  }
  failed_positions_.push_back(*outcome.position);
  // Count the failure again, for any caller that read state() between the I/O error and now.
  ++state_.failures;
  outcome.position = Error(absl::StatusCode::kUnknown,
                           "the outcome of this write is unknown: the disk of the data folder %s "
                           "failed (%s). It is not applied now, but may be if the daemon restarts "
                           "before the disk works again",
                           Printable(folder_.path()), error_.message());
}

absl::Status Journal::Refusal() const {
  if (error_.ok() && !state_.needs_checkpoint) return absl::OkStatus();
  // Only the text of this error is passed on.
  if (absl::StrContains(error_.message(), std::strerror(EMFILE))) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "the daemon has run out of file descriptors (%s); raise its `ulimit -n`. Writes "
                 "resume once it can open files again",
                 error_.message());
  }
  const bool is_full = absl::IsResourceExhausted(error_);
  return Error(is_full ? error_.code() : absl::StatusCode::kFailedPrecondition,
               "the disk of the data folder %s %s (%s); writes resume once it works again",
               Printable(folder_.path()), is_full ? "is full" : "has failed",
               error_.ok() ? "a checkpoint is replacing what it lost" : error_.message());
}

void Journal::NoteProblem(const absl::Status& problem) {
  if (std::exchange(is_refusing_, !problem.ok()) == !problem.ok()) return;
  if (problem.ok()) return LogWarning("writes have resumed");
  LogError("refusing writes: %s", problem.message());
}

absl::Status Journal::Repair() {
  repairing_ = true;
  const std::vector<uint64_t> failed = failed_positions_;
  const uint64_t last = state_.last;
  // A failed sync can lose records that had reached the kernel, so lower the mark to the last
  // synced record.
  const JournalMark lowered = {.written = mark_.synced, .synced = mark_.synced};
  mu_.unlock();
  const absl::StatusOr<bool> is_whole = [&]() -> absl::StatusOr<bool> {
    TY_RETURN_IF_ERROR(folder_.Upgrade());  // Before any record in the current format.
    TY_RETURN_IF_ERROR(ReplaceFile(folder_.mark_path(), lowered.Encode()));
    TY_ASSIGN_OR_RETURN(mark_file_, File::Open(folder_.mark_path(), O_WRONLY));
    TY_RETURN_IF_ERROR(database_.OpenToWrite());
    return files_.Restart(lowered.synced + 1, last, failed);
  }();
  mu_.lock();
  repairing_ = false;
  repair_due_ = Now() + kRepairDelay;
  TY_RETURN_IF_ERROR(is_whole.status());
  failed_positions_.clear();
  state_.needs_checkpoint = !*is_whole;
  mark_ = *is_whole ? JournalMark{.written = last, .synced = last} : lowered;
  error_ = absl::OkStatus();
  NoteProblem(Refusal());
  StoreMark();
  return absl::OkStatus();
}

}  // namespace tensoryard::storage
