#include "resources/dataset/dataset.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"

namespace tensoryard {
namespace {

constexpr int64_t kConstantBytes = 256;
// A parked Await repeats its attempt this often, which shows the pass that its reader is still
// there.
constexpr std::chrono::seconds kWaiterPulse(10);

// Copies of the jobs that the first `effect_count` pending effects change. Nullopt means deleted.
struct PendingJobs {
  std::map<std::string, std::optional<Job>> jobs;
  size_t effect_count = 0;
};

bool IsHidden(const std::string& job) { return job.starts_with(Dataset::kDispatchPrefix); }

int64_t MemoryOf(const dispatch::Record& record) {
  return 512 + 4 * static_cast<int64_t>(record.ByteSizeLong());
}

}  // namespace

std::shared_ptr<Dataset> Dataset::Create(const Handle& handle, const Allocator& allocator) {
  return std::shared_ptr<Dataset>(new Dataset(handle, allocator.budget));
}

absl::StatusOr<Dataset::Definition> Dataset::definition() const {
  const ReaderLock lock(mu_);
  if (definition_) return *definition_;
  return Fail(absl::StatusCode::kFailedPrecondition,
              "it has no pipeline; delete it and register one");
}

TensorList Dataset::constants() const {
  const ReaderLock lock(mu_);
  return constants_;
}

Write Dataset::MakeJobWrite(std::function<absl::Status(WritePlan&)> plan) {
  return MakeWrite(0, [this, planner = std::move(plan)](WritePlan& plan) {
    return plan.pending(*this).empty() || plan.is_transaction() ? planner(plan) : plan.Postpone();
  });
}

Write Dataset::AddConstants(TensorList constants) {
  return MakeJobWrite([this, constants = std::move(constants)](WritePlan& plan) {
    return AddEvent(constants, plan);
  });
}

Write Dataset::Define(Definition definition) {
  return MakeJobWrite([this, definition = std::move(definition)](WritePlan& plan) {
    return AddEvent(definition, plan);
  });
}

absl::Status Dataset::ChangeJob(JobChange change, WritePlan& plan) {
  const std::string topic = change.job;
  // Only a job's first failure is logged until all are dealt with, so that the log cannot flood.
  const bool is_first_failure = !change.failed.empty() && FindJob(topic, plan)->failed.empty();
  const int64_t failed = is_first_failure ? change.failed.runs().begin()->first : -1;
  TY_RETURN_IF_ERROR(AddEvent(std::move(change), plan));
  plan.IfKept([this, topic, failed] {
    WakeAll(topic);
    if (failed < 0) return;
    LogWarning("%s has set element %d of the job %s aside; `tensoryard failed` lists such elements",
               handle().ToString(), failed, Quote(topic));
  });
  return absl::OkStatus();
}

absl::Status Dataset::ChangeDispatch(dispatch::Change change, WritePlan& plan) {
  if (change.records().empty()) return absl::OkStatus();
  TY_RETURN_IF_ERROR(AddEvent(std::move(change), plan));
  plan.IfKept([this] { WakeAll(kDispatchPrefix); });
  return absl::OkStatus();
}

void Dataset::ReadDispatch(const std::function<void(const DispatchRecords&)>& read) const {
  const ReaderLock lock(mu_);
  read(dispatch_records_);
}

absl::Status Dataset::AddEvent(Event::What what, WritePlan& plan) {
  auto event = std::make_unique<Event>(std::move(what));
  int64_t growth = 0;
  if (const auto* change = std::get_if<JobChange>(&event->what)) {
    const bool is_new = FindJob(change->job, plan) == nullptr;
    if (is_new && (!change->starts || !definition_))
      return Fail(absl::StatusCode::kNotFound, "it has no job %s", Quote(change->job));
    // Any pending effect may start a job too.
    if (is_new && !IsHidden(change->job) &&
        visible_job_count_ + plan.pending(*this).size() >= kMaxJobs) {
      return Fail(absl::StatusCode::kResourceExhausted,
                  "it has %d jobs, which is the limit; delete some", kMaxJobs);
    }
    growth = is_new ? Job().bytes() + std::ssize(change->job) : 0;
    // Allowed on a full disk: a job's records are small, and its trainers should keep going.
    event->only_removes = !is_new || IsHidden(change->job);
  } else if (const auto* records = std::get_if<dispatch::Change>(&event->what)) {
    for (const dispatch::Record& record : records->records())
      growth += dispatch_records_.contains(record.id()) ? 0 : MemoryOf(record);
    event->only_removes = true;
  } else if (definition_) {
    return Fail(absl::StatusCode::kFailedPrecondition,
                "it has its pipeline, and cannot be changed");
  } else if (const auto* constants = std::get_if<TensorList>(&event->what)) {
    growth = kConstantBytes * std::ssize(*constants);
  }
  TY_ASSIGN_OR_RETURN(event->room, Named(plan.allocator().Reserve(growth)));
  plan.Add(shared_from_this(), std::move(event));
  return absl::OkStatus();
}

void Dataset::Apply(Effect& effect) {
  auto& what = static_cast<Event&>(effect).what;
  if (auto* constants = std::get_if<TensorList>(&what)) {
    for (Tensor& constant : *constants)
      tensor_bytes_ += constants_.emplace_back(std::move(constant)).HeldBytes();
    overhead_ += kConstantBytes * std::ssize(*constants);
  } else if (auto* definition = std::get_if<Definition>(&what)) {
    tensor_bytes_ += definition->graph.HeldBytes() + definition->metadata.HeldBytes();
    definition_ = std::move(*definition);
  } else if (auto* change = std::get_if<dispatch::Change>(&what)) {
    ApplyToDispatch(*change);
  } else {
    ApplyToJob(std::get<JobChange>(what));
  }
  memory_.Resize(overhead_);
}

void Dataset::ApplyToDispatch(dispatch::Change& change) {
  for (dispatch::Record& record : *change.mutable_records()) {
    const int64_t id = record.id();
    if (const auto old = dispatch_records_.extract(id)) overhead_ -= MemoryOf(old.mapped());
    if (record.kind_case() != dispatch::Record::KIND_NOT_SET)
      overhead_ += MemoryOf(dispatch_records_[id] = std::move(record));
  }
}

void Dataset::ApplyToJob(const JobChange& change) {
  const auto [place, is_new] = jobs_.try_emplace(change.job);
  Job& job = place->second;
  if (!IsHidden(change.job)) visible_job_count_ += (is_new ? 1 : 0) - (change.deletes ? 1 : 0);
  if (!is_new) overhead_ -= job.bytes() + std::ssize(change.job);
  if (change.deletes || change.starts) {
    for (const auto& [reader, reader_leases] : job.readers) lease_ends_.Erase({change.job, reader});
  }
  if (change.deletes) {
    jobs_.erase(place);
    return;
  }
  // An epoch whose every element is acknowledged is finished, though no reader has seen its end.
  if (change.starts && !job.length && definition_->cardinality >= 0)
    job.length = definition_->cardinality;
  job.Apply(change);
  overhead_ += job.bytes() + std::ssize(change.job);
  if (change.reader_leases) Renew(change.job, change.reader);
}

const Job* Dataset::FindJob(const std::string& name) const {
  const auto found = jobs_.find(name);
  return found != jobs_.end() ? &found->second : nullptr;
}

const Job* Dataset::FindJob(const std::string& name, WritePlan& plan) const {
  if (!plan.is_transaction() || plan.pending(*this).empty()) return FindJob(name);
  std::any& scratch = plan.scratch(*this);
  if (!scratch.has_value()) scratch = PendingJobs();
  auto& pending = std::any_cast<PendingJobs&>(scratch);
  for (const Effect* effect : plan.pending(*this).subspan(pending.effect_count)) {
    ++pending.effect_count;
    const auto* change = std::get_if<JobChange>(&static_cast<const Event*>(effect)->what);
    if (change == nullptr) continue;
    const auto [place, is_first] = pending.jobs.try_emplace(change->job);
    std::optional<Job>& job = place->second;
    if (const Job* stored = FindJob(change->job); is_first && stored != nullptr) job = *stored;
    change->deletes ? job.reset() : (job ? *job : job.emplace()).Apply(*change);
  }
  const auto found = pending.jobs.find(name);
  if (found == pending.jobs.end()) return FindJob(name);
  return found->second ? &*found->second : nullptr;
}

std::optional<Write> Dataset::VoidLeases() {
  return MakeJobWrite([this](WritePlan& plan) {
    for (const auto& [name, job] : jobs_) {
      for (const auto& [reader, reader_leases] : job.readers) {
        TY_RETURN_IF_ERROR(
            ChangeJob({.job = name, .reader = reader, .reader_leases = ReaderLeases()}, plan));
      }
      if (IsHidden(name)) TY_RETURN_IF_ERROR(ChangeJob({.job = name, .deletes = true}, plan));
    }
    // TensorFlow's iterators cannot go back, so they must end rather than get elements again.
    dispatch::Change removals;
    for (const auto& [id, record] : dispatch_records_) removals.add_records()->set_id(id);
    return ChangeDispatch(std::move(removals), plan);
  });
}

void Dataset::Renew(const std::string& name, int64_t reader) {
  lease_ends_.Erase({name, reader});
  const Job* job = FindJob(name);
  if (!is_in_service_ || job == nullptr || !job->readers.contains(reader)) return;
  lease_ends_.Set({name, reader}, Now() + job->readers.at(reader).lease_duration);
}

void Dataset::EndUpkeep() {
  is_in_service_ = false;
  lease_ends_ = {};
}

absl::Status Dataset::PlanUpkeep(WritePlan& plan) {
  if (!std::exchange(is_in_service_, true)) {
    // A standby that takes over has seen no reads, and must not expire the dataset for that.
    NoteUse();
    for (const auto& [name, job] : jobs_) {
      for (const auto& [reader, reader_leases] : job.readers) Renew(name, reader);
    }
  }
  for (const auto& [name, reader] : lease_ends_.Due(Now(), 1024)) {
    TY_RETURN_IF_ERROR(
        ChangeJob(jobs_.at(name).EndLeases(name, reader, IndexSet(0, IndexSet::kEnd)), plan));
  }
  return absl::OkStatus();
}

Write Dataset::Await(std::string topic, Attempt attempt, std::function<std::string()> awaited) {
  Write write = MakeJobWrite([this, topic, attempt = std::move(attempt)](WritePlan& plan) {
    NoteUse();
    waiting_.erase({topic, plan.ticket()});
    TY_ASSIGN_OR_RETURN(const bool is_done, attempt(plan));
    if (is_done) return absl::OkStatus();
    waiting_.emplace(topic, plan.ticket());
    return plan.Park(Now() + kWaiterPulse);
  });
  LetWait(
      write, [awaited = std::move(awaited)](WritePlan&) { return awaited(); },
      [this, topic = std::move(topic)](const WritePlan& plan) {
        waiting_.erase({topic, plan.ticket()});
      });
  return write;
}

Write Dataset::Wake(std::string topic) {
  return MakeWrite(0, [this, topic = std::move(topic)](WritePlan&) {
    WakeAll(topic);
    return absl::OkStatus();
  });
}

void Dataset::WakeAll(const std::string& topic) {
  auto waiter = waiting_.lower_bound({topic, {Instant::min()}});
  for (; waiter != waiting_.end() && waiter->first == topic; waiter = waiting_.erase(waiter)) {
    woken_.insert(waiter->second);
  }
}

std::optional<Ticket> Dataset::NextToWake(WritePlan&) {
  if (woken_.empty()) return std::nullopt;
  return woken_.extract(woken_.begin()).value();
}

void Dataset::VisitJobs(const std::function<void(const std::string&, const Job&)>& visit) const {
  const ReaderLock lock(mu_);
  for (const auto& [name, job] : jobs_) {
    if (!IsHidden(name)) visit(name, job);
  }
}

bool Dataset::HasExpired(Instant unused_since) const {
  const ReaderLock lock(mu_);
  return definition_ && definition_->expires && last_use_.load() < unused_since;
}

Dataset::Attachment& Dataset::attachment(const std::function<std::unique_ptr<Attachment>()>& make) {
  const MutexLock lock(attachment_mu_);
  if (attachment_ == nullptr) attachment_ = make();
  return *attachment_;
}

ResourceInfo Dataset::Describe() const {
  ResourceInfo info;
  {
    const ReaderLock lock(mu_);
    const Definition shown = definition_.value_or(Definition());
    int64_t failed = 0;
    for (const auto& [name, job] : jobs_) failed += job.failed.count();
    info = {.spec = {{"element", shown.element},
                     {"cardinality", shown.cardinality},
                     {"expires", shown.expires}},
            .size = std::max<int64_t>(0, shown.cardinality),
            .bytes = tensor_bytes_ + overhead_,
            .state = {{"jobs", static_cast<int64_t>(visible_job_count_)}, {"failed", failed}}};
  }
  const MutexLock lock(attachment_mu_);
  if (attachment_ != nullptr) attachment_->Describe(info);
  return info;
}

int64_t Dataset::DumpBytes() const {
  const ReaderLock lock(mu_);
  return tensor_bytes_ + overhead_ / 4;
}

absl::Status Dataset::CheckReplacement(const Resource& draft) const {
  const auto& other = static_cast<const Dataset&>(draft);
  const auto mine = definition();
  const auto theirs = other.definition();
  if (!mine.ok()) return absl::OkStatus();  // It has been emptied for a restore.
  if (theirs.ok() && mine->graph == theirs->graph && constants() == other.constants()) {
    return absl::OkStatus();
  }
  return Reject("it exists with another pipeline");
}

}  // namespace tensoryard
