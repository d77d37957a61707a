#include "kernels/dataset/reading.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace tensoryard {
namespace {

using Found = Run::Found;

constexpr int64_t kMaxTensorsInPage = 1 << 16;
constexpr size_t kMaxLeasesOfReader = 4096;

// The topic of a reader outside any job. No job's name can start with a newline.
std::string TopicOf(int64_t reader) { return absl::StrCat("\n", reader); }

// Adds the elements `index`, `after(index)` and so on to `page`. Returns why it stopped, which is
// kElement if the page is full. A failure is left for the next page, unless this page is empty.
absl::StatusOr<Found> Fill(Run& run, int64_t index, const std::function<int64_t(int64_t)>& after,
                           Page& page) {
  constexpr int64_t kBytesPerElement = 40;  // For its index and its count.
  int64_t bytes = 0;
  int64_t tensors = 0;
  for (Element element;; index = after(index)) {
    const bool is_first = page.elements.empty();
    const absl::StatusOr<Found> found = run.Get(index, /*wakes=*/is_first, element);
    if (!found.ok() || *found == Found::kGone) return is_first ? found : Found::kElement;
    if (*found != Found::kElement || std::ssize(page.elements) == page.max_elements) return found;
    bytes += kBytesPerElement;
    for (const Tensor& tensor : element) {
      bytes += page.bytes_of(tensor);
      tensors += 1 + static_cast<int64_t>(tensor.rank() / 4);
    }
    if (is_first && bytes > page.max_bytes)
      return MessageTooLarge(absl::StrCat("reply with element ", index), bytes, page.max_bytes);
    if (!is_first &&
        (bytes > std::min(page.target_bytes, page.max_bytes) || tensors > kMaxTensorsInPage))
      return found;
    page.indices.push_back(index);
    page.elements.push_back(std::exchange(element, {}));
  }
}

// Fills `page` from the run of `topic`, which it starts if need be. A run that fails is ended, so
// that the next request tries afresh.
absl::StatusOr<std::pair<std::shared_ptr<Run>, Found>> FillFromRun(
    DatasetEngine& engine, Dataset& dataset, const std::string& topic, const Run::Options& options,
    const std::function<void(Run::Options&)>& complete, int64_t first,
    const std::function<int64_t(int64_t)>& after, Page& page) {
  page.indices.clear();
  page.elements.clear();
  for (int attempt = 0; attempt < 2; ++attempt) {
    TY_ASSIGN_OR_RETURN(const auto run, engine.RunOf(dataset, topic, options, complete));
    const absl::StatusOr<Found> found = Fill(*run, first, after, page);
    if (found.ok() && *found != Found::kGone) return std::pair(run, *found);
    engine.EndRun(dataset, topic);
    TY_RETURN_IF_ERROR(dataset.Named(found.status()));
  }
  return dataset.Fail(absl::StatusCode::kDataLoss,
                      "element %d is both done and not; delete the job", first);
}

const ReaderLeases* LeasesOf(const Dataset& dataset, const JobReader& who, WritePlan& plan) {
  const Job* job = dataset.FindJob(who.job, plan);
  if (job == nullptr || job->pass.epoch != who.epoch) return nullptr;
  const auto found = job->readers.find(who.reader);
  return found != job->readers.end() ? &found->second : nullptr;
}

absl::Status NotHeld(const Dataset& dataset, const JobReader& who, absl::string_view what) {
  return dataset.Fail(
      absl::StatusCode::kAborted,
      "%s of the job %s is not held: its lease ran out or was released, it has been "
      "acknowledged already, or the job was restored or has moved on",
      what, Quote(who.job));
}

// Shortens `page` so that an element that is on the last of several attempts is alone in its page.
void IsolateLastAttempt(const Job& job, int64_t max_attempts, Page& page) {
  const auto last = std::ranges::find_if(page.indices, [&](int64_t index) {
    return max_attempts > 1 && job.AttemptsAt(index) >= max_attempts - 1;
  });
  if (last == page.indices.end()) return;
  page.indices.resize(std::max<int64_t>(last - page.indices.begin(), 1));
  page.elements.resize(page.indices.size());
}

// Fails if the reader would pass over unfinished elements. Only a new loop may, and not over an
// epoch that its client has seen ended, since the job has then gone back. `job` may be null.
absl::Status CheckEpoch(const Dataset& dataset, const Job* job, const JobReader& who,
                        const JobTake& take) {
  const bool is_under_way = take.is_under_way && job != nullptr;
  if (is_under_way && job->cut_epochs.contains(who.epoch)) {
    return dataset.Fail(absl::StatusCode::kFailedPrecondition,
                        "another reader has moved the job %s to epoch %d before epoch %d was done",
                        Quote(who.job), job->pass.epoch, who.epoch);
  }
  const int64_t first_open = job == nullptr ? 0 : job->pass.epoch + (job->is_finished() ? 1 : 0);
  if (who.epoch <= first_open || (!is_under_way && take.reached <= first_open))
    return absl::OkStatus();
  return dataset.Fail(absl::StatusCode::kFailedPrecondition,
                      "the job %s has not finished epoch %d, which going on with epoch %d would "
                      "skip; after a rollback or a restore, go on from the job's own epoch",
                      Quote(who.job), first_open, who.epoch);
}

absl::StatusOr<bool> TryTake(DatasetEngine& engine, Dataset& dataset, const JobReader& who,
                             const JobTake& take, Page& page, WritePlan& plan) {
  const Job* job = dataset.FindJob(who.job, plan);
  // No element may be made from a seed that could still be discarded.
  if (const Job* stored = dataset.FindJob(who.job); stored == nullptr || stored->pass != job->pass)
    return plan.Postpone();
  page.is_last = true;
  if (job->pass.epoch > who.epoch) return true;
  if (job->is_finished()) {
    engine.EndRun(dataset, who.job);
    if (job->failed.empty() || take.allows_failed || !take.waits_for_others) return true;
    return dataset.Fail(absl::StatusCode::kFailedPrecondition,
                        "the job %s has reached the end of epoch %d, but %d of its elements have "
                        "failed and are not done; requeue them, or pass allow_failed",
                        Quote(who.job), who.epoch, job->failed.count());
  }
  const ReaderLeases* before = LeasesOf(dataset, who, plan);
  ReaderLeases reader_leases = before != nullptr ? *before : ReaderLeases();
  if (const auto arrived = reader_leases.leases.extract(take.previous))
    reader_leases.leases[0].Add(arrived.mapped());
  if (reader_leases.leases.size() >= kMaxLeasesOfReader) {
    return dataset.Fail(absl::StatusCode::kResourceExhausted,
                        "a reader may hold %d pages without acknowledging them",
                        kMaxLeasesOfReader);
  }
  const IndexSet reusable = std::exchange(reader_leases.leases[take.ticket], {});
  const int64_t first = job->NextFree(0, reusable);
  if (job->length && first >= *job->length) return !take.waits_for_others;

  const auto complete = [&](Run::Options& options) {
    options.unwanted = job->acknowledged;
    options.unwanted.Add(job->failed);
    options.files = job->files;
  };
  const auto after = [&](int64_t index) { return job->NextFree(index + 1, reusable); };
  TY_ASSIGN_OR_RETURN(const auto filled, FillFromRun(engine, dataset, who.job, {job->pass},
                                                     complete, first, after, page));
  const auto& [run, found] = filled;
  if (found == Found::kEnd && job->length && run->length() != *job->length) {
    return dataset.Fail(absl::StatusCode::kFailedPrecondition,
                        "the job %s had %d elements in this epoch, and now has %d", Quote(who.job),
                        *job->length, run->length());
  }
  if (!job->failed.empty()) run->Drop(job->failed);
  if (!job->attempts.empty()) IsolateLastAttempt(*job, take.max_attempts, page);
  page.is_last = false;
  JobChange change = {.job = who.job, .files = run->FilesBeyond(job->files), .reader = who.reader};
  if (found == Found::kEnd && !job->length) change.length = run->length();
  if (!page.indices.empty()) {
    reader_leases.lease_duration = take.lease_duration;
    reader_leases.max_attempts = take.max_attempts;
    for (const int64_t index : page.indices)
      reader_leases.leases[take.ticket].Add(index, index + 1);
    change.reader_leases = std::move(reader_leases);
  }
  if (change.reader_leases || change.length)
    TY_RETURN_IF_ERROR(dataset.ChangeJob(std::move(change), plan));
  return found != Found::kLater || !page.indices.empty();
}

}  // namespace

Write ReadAt(DatasetEngine& engine, Dataset& dataset, std::shared_ptr<Cursor> cursor,
             std::shared_ptr<Page> page) {
  const std::string topic = TopicOf(cursor->reader);
  auto attempt = [&engine, &dataset, topic, cursor,
                  page = std::move(page)](WritePlan&) -> absl::StatusOr<bool> {
    page->is_last = cursor->has_ended;
    if (cursor->has_ended) return true;
    const auto after = [&](int64_t index) { return index + cursor->shards; };
    const int64_t first =
        cursor->shard + RangeLength(cursor->shard, cursor->next, cursor->shards) * cursor->shards;
    const IndexSet passed(0, first);
    if (const auto run = engine.FindRun(dataset, topic)) run->Drop(passed);
    const auto complete = [&](Run::Options& options) { options.unwanted = passed; };
    const Run::Options wanted = {cursor->pass, cursor->shards, cursor->shard};
    TY_ASSIGN_OR_RETURN(const auto filled,
                        FillFromRun(engine, dataset, topic, wanted, complete, first, after, *page));
    if (!page->indices.empty()) cursor->next = page->indices.back() + 1;
    page->is_last = cursor->has_ended = filled.second == Found::kEnd;
    if (page->is_last) engine.EndRun(dataset, topic);
    return page->is_last || !page->indices.empty();
  };
  return dataset.Await(topic, std::move(attempt), [cursor] {
    return absl::StrCat("element ", cursor->next, " to be prepared");
  });
}

Write EndReading(DatasetEngine& engine, Dataset& dataset, int64_t reader) {
  return dataset.MakeJobWrite([&engine, &dataset, reader](WritePlan&) {
    engine.EndRun(dataset, TopicOf(reader));
    return absl::OkStatus();
  });
}

Write TakeFromJob(DatasetEngine& engine, Dataset& dataset, const JobReader& who, JobTake take,
                  std::shared_ptr<Page> page) {
  auto attempt = [&engine, &dataset, who, take,
                  page = std::move(page)](WritePlan& plan) mutable -> absl::StatusOr<bool> {
    const Job* job = dataset.FindJob(who.job, plan);
    TY_RETURN_IF_ERROR(CheckEpoch(dataset, job, who, take));
    take.is_under_way = true;
    page->is_last = false;
    if (job != nullptr && job->pass.epoch >= who.epoch)
      return TryTake(engine, dataset, who, take, *page, plan);
    // The seed must be stored before any element is made from it, so this page stays empty.
    const Pass pass = {who.epoch, job != nullptr ? job->pass.seed : NewId()};
    TY_RETURN_IF_ERROR(dataset.ChangeJob({.job = who.job, .starts = pass}, plan));
    return true;
  };
  auto awaited = [&dataset, name = who.job] {
    const Job* job = dataset.FindJob(name);
    return absl::StrFormat("an element of the job %s, which has %d acknowledged and %d leased",
                           Quote(name), job != nullptr ? job->acknowledged.count() : 0,
                           job != nullptr ? job->leased.count() : 0);
  };
  return dataset.Await(who.job, std::move(attempt), std::move(awaited));
}

Write AcknowledgeInJob(DatasetEngine& engine, Dataset& dataset, JobReader who,
                       std::optional<std::vector<int64_t>> indices,
                       std::function<void(std::vector<int64_t>, WritePlan&)> on_lost) {
  return dataset.MakeJobWrite([&engine, &dataset, who = std::move(who),
                               indices = std::move(indices),
                               on_lost = std::move(on_lost)](WritePlan& plan) {
    const ReaderLeases* before = LeasesOf(dataset, who, plan);
    ReaderLeases reader_leases = before != nullptr ? *before : ReaderLeases();
    IndexSet held;
    for (const auto& [ticket, lease] : reader_leases.leases) held.Add(lease);
    IndexSet done = indices ? IndexSet() : held;
    std::vector<int64_t> lost;
    for (const int64_t index : indices.value_or(std::vector<int64_t>())) {
      held.Contains(index) ? done.Add(index, index + 1) : lost.push_back(index);
    }
    if (plan.is_transaction() && (indices ? !lost.empty() : held.empty())) {
      return NotHeld(dataset, who, indices ? absl::StrCat("element ", lost.front()) : "an element");
    }
    on_lost(std::move(lost), plan);
    if (done.empty()) return absl::OkStatus();
    for (auto& [ticket, lease] : reader_leases.leases) lease.Remove(done);
    std::erase_if(reader_leases.leases, [](const auto& entry) { return entry.second.empty(); });
    // Dropping early is safe: if the change fails, the next reader of these elements restarts the
    // run.
    if (const auto run = engine.FindRun(dataset, who.job))
      plan.IfKept([run, done] { run->Drop(done); });
    JobChange change = {
        .job = who.job, .acknowledged = done, .reader = who.reader, .reader_leases = reader_leases};
    return dataset.ChangeJob(std::move(change), plan);
  });
}

Write RenewInJob(Dataset& dataset, JobReader who, bool must_hold) {
  return dataset.MakeJobWrite([&dataset, who = std::move(who), must_hold](WritePlan& plan) {
    if (must_hold && LeasesOf(dataset, who, plan) == nullptr)
      return NotHeld(dataset, who, "an element");
    dataset.NoteUse();
    dataset.Renew(who.job, who.reader);
    return absl::OkStatus();
  });
}

Write ReleaseInJob(Dataset& dataset, JobReader who, IndexSet blamed) {
  return dataset.MakeJobWrite(
      [&dataset, who = std::move(who), blamed = std::move(blamed)](WritePlan& plan) {
        if (LeasesOf(dataset, who, plan) == nullptr) return absl::OkStatus();
        return dataset.ChangeJob(
            dataset.FindJob(who.job, plan)->EndLeases(who.job, who.reader, blamed), plan);
      });
}

Write ConsumeInJob(DatasetEngine& engine, Dataset& dataset, const std::string& name,
                   std::shared_ptr<Page> page, std::function<absl::Status(WritePlan&)> on_end) {
  auto attempt = [&engine, &dataset, name, page = std::move(page),
                  on_end = std::move(on_end)](WritePlan& plan) -> absl::StatusOr<bool> {
    page->elements.clear();
    if (const Job* job = dataset.FindJob(name)) {
      const auto complete = [&](Run::Options& options) {
        options.unwanted = job->acknowledged;
        options.files = job->files;
      };
      const auto after = [](int64_t index) { return index + 1; };
      TY_ASSIGN_OR_RETURN(const auto filled,
                          FillFromRun(engine, dataset, name, {job->pass}, complete,
                                      job->NextFree(0, {}), after, *page));
      const auto& [run, found] = filled;
      if (!page->indices.empty()) {
        const IndexSet taken(page->indices.front(), page->indices.back() + 1);
        run->Drop(taken);
        TY_RETURN_IF_ERROR(dataset.ChangeJob(
            {.job = name, .files = run->FilesBeyond(job->files), .acknowledged = taken}, plan));
        return true;
      }
      if (found != Found::kEnd) return false;
    }
    TY_RETURN_IF_ERROR(on_end(plan));
    return true;
  };
  return dataset.Await(name, std::move(attempt), [] { return "an element to be prepared"; });
}

Write RequeueInJob(Dataset& dataset, std::string job) {
  return dataset.MakeJobWrite([&dataset, job = std::move(job)](WritePlan& plan) {
    return dataset.ChangeJob({.job = job, .requeues = true}, plan);
  });
}

Write DeleteJob(DatasetEngine& engine, Dataset& dataset, std::string job) {
  return dataset.MakeJobWrite([&engine, &dataset, job = std::move(job)](WritePlan& plan) {
    TY_RETURN_IF_ERROR(dataset.ChangeJob({.job = job, .deletes = true}, plan));
    plan.IfKept([&engine, &dataset, job] { engine.EndRun(dataset, job); });
    return absl::OkStatus();
  });
}

}  // namespace tensoryard
