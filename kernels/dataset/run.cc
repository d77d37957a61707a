#include "kernels/dataset/run.h"

#include <utility>

#include "base/text.h"

namespace tensoryard {

Run::Run(Options options) : options_(std::move(options)) {}

bool Run::Matches(const Options& options) const {
  return options.pass == options_.pass && options.shards == options_.shards &&
         options.shard == options_.shard;
}

void Run::Work(ResourceManager& manager, ThreadPool& helpers) {
  absl::Status outcome = Produce(manager, helpers);
  {
    const MutexLock lock(mu_);
    outcome_ = std::move(outcome);
  }
  options_.wake();
  decltype(kept_) rest;
  const MutexLock lock(mu_);
  Wait([] { return false; });
  rest.swap(kept_);
}

absl::Status Run::Produce(ResourceManager& manager, ThreadPool& helpers) {
  TY_ASSIGN_OR_RETURN(const PipelinePtr pipeline, std::exchange(options_.pipeline, nullptr)());
  const GraphHost host = {manager,
                          [this] { return CheckNotStopped(); },
                          {.budget = options_.account.get(), .share_of_spare = 0.5}};
  RunContext context(
      host, [this] { return PauseIfUnused(); }, helpers, options_.container, options_.root,
      options_.pass, std::bind_front(&Run::CheckFile, this));
  TY_ASSIGN_OR_RETURN(const StagePtr last, pipeline->Build(host));
  const CurrentWork work(&host.check_wanted);
  int64_t skip = 0;
  if (last->resume != nullptr) {
    // The last unwanted element is produced again, which shows that the pass is that long.
    const MutexLock lock(mu_);
    produced_ = skip = std::max<int64_t>(0, options_.unwanted.NextAbsent(0) - 1);
  }
  Iterator elements = last->StartAfter(context, skip);
  for (Element element; elements.Next(element);) {
    TY_RETURN_IF_ERROR(pipeline->Check(element));
    TY_RETURN_IF_ERROR(Keep(std::exchange(element, {}), host.allocator));
  }
  return context.status();
}

absl::Status Run::Keep(Element element, const Allocator& allocator) {
  int64_t bytes = ElementOverhead(element);
  TY_ASSIGN_OR_RETURN(Reservation memory, allocator.Reserve(bytes));
  for (const Tensor& tensor : element) bytes += tensor.PackedBytes();
  auto kept = std::make_unique<Kept>(Kept{std::move(element), bytes, std::move(memory)});
  {
    const MutexLock lock(mu_);
    if (IsAheadBy(kAheadElements, kAheadBytes)) {
      is_full_ = true;
      Wait([this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return !is_full_; });
    }
    const int64_t index = produced_++;
    if (index % options_.shards != options_.shard || options_.unwanted.Contains(index))
      return absl::OkStatus();
    kept_.emplace_hint(kept_.end(), index, std::move(kept));
    if (index >= frontier_) {
      ++ahead_elements_;
      ahead_bytes_ += bytes;
    }
    if (!std::exchange(is_watched_, false)) return absl::OkStatus();
  }
  options_.wake();
  return absl::OkStatus();
}

bool Run::IsAheadBy(int64_t elements, int64_t bytes) const {
  return ahead_elements_ >= elements ||
         (ahead_elements_ >= 2 && (ahead_bytes_ >= bytes || !options_.account->HasRoom()));
}

void Run::Wait(const std::function<bool()>& is_ready) {
  while (!is_stopped_ && !is_ready()) {
    if (Now() >= last_use_ + kStopAfter) is_stopped_ = true;
    changed_.wait_until(mu_, last_use_ + kStopAfter);
  }
}

absl::Status Run::CheckNotStopped() const {
  if (has_given_way_) {
    return absl::ResourceExhaustedError(
        "the buffers and caches of this pass had to give way at the memory limit; use smaller "
        "ones, or raise the daemon's --memory-limit");
  }
  return is_stopped_ ? absl::CancelledError("the run has stopped") : absl::OkStatus();
}

absl::Status Run::PauseIfUnused() {
  if (++steps_ % 256 == 0) {
    const MutexLock lock(mu_);
    Wait([this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return Now() < last_use_ + kPauseAfter; });
  }
  return CheckNotStopped();
}

void Run::Stop() {
  const MutexLock lock(mu_);
  is_stopped_ = true;
  changed_.notify_all();
}

void Run::GiveWay() {
  const MutexLock lock(mu_);
  (IsAwaited() ? has_given_way_ : is_stopped_) = true;
  is_full_ = false;
  changed_.notify_all();
}

Instant Run::idle_since() const {
  const MutexLock lock(mu_);
  return IsAwaited() ? kNever : last_use_;
}

// A reader that is still waiting retries well within kPauseAfter, so a longer silence means that it
// has gone.
bool Run::IsAwaited() const { return is_watched_ && !outcome_ && Now() < last_use_ + kPauseAfter; }

void Run::PassUpTo(int64_t end) {
  if (end <= frontier_) return;
  for (auto next = kept_.lower_bound(frontier_); next != kept_.end() && next->first < end; ++next) {
    --ahead_elements_;
    ahead_bytes_ -= next->second->bytes;
  }
  frontier_ = end;
  if (!is_full_ || IsAheadBy(kAheadElements / 2, kAheadBytes / 2)) return;
  is_full_ = false;
  changed_.notify_all();
}

absl::StatusOr<Run::Found> Run::Get(int64_t index, bool wakes, Element& element) {
  const MutexLock lock(mu_);
  if (is_stopped_) return Found::kGone;
  if (const Instant now = wakes ? Now() : last_use_;
      now - std::exchange(last_use_, now) >= kPauseAfter)
    changed_.notify_all();
  if (const auto found = kept_.find(index); found != kept_.end()) {
    element = found->second->element;
    PassUpTo(index + 1);
    return Found::kElement;
  }
  if (index < produced_ || options_.unwanted.Contains(index)) return Found::kGone;
  if (outcome_) {
    TY_RETURN_IF_ERROR(*outcome_);
    return Found::kEnd;
  }
  PassUpTo(index);
  is_watched_ |= wakes;
  return Found::kLater;
}

void Run::Drop(const IndexSet& indices) {
  const MutexLock lock(mu_);
  options_.unwanted.Add(indices);
  for (const auto& [first, end] : indices.runs()) {
    PassUpTo(end);
    kept_.erase(kept_.lower_bound(first), kept_.lower_bound(end));
  }
}

int64_t Run::length() const {
  const MutexLock lock(mu_);
  return produced_;
}

absl::Status Run::CheckFile(const std::string& path, uint64_t fingerprint) {
  const MutexLock lock(mu_);
  if (options_.files.try_emplace(path, fingerprint).first->second == fingerprint)
    return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "the file %s has changed since this epoch first read it; put it back, or go on to a "
               "later epoch",
               Quote(path));
}

Fingerprints Run::FilesBeyond(const Fingerprints& known) const {
  const MutexLock lock(mu_);
  Fingerprints added;
  if (options_.files.size() == known.size()) return added;
  std::ranges::set_difference(options_.files, known, std::inserter(added, added.end()));
  return added;
}

}  // namespace tensoryard
