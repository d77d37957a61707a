#include "server/tf_data/job_store.h"

#include <ctime>

#include "absl/strings/str_cat.h"
#include "base/await.h"
#include "base/tensorflow_hash.h"

namespace tensoryard::tf_data {

std::string JobStore::HiddenJobOf(int64_t iteration) {
  return absl::StrCat(Dataset::kDispatchPrefix, iteration);
}

JobStore::Listed JobStore::ListingOf(const Dataset& dataset) {
  const Handle name = dataset.handle();
  const std::string id = DatasetEngine::IdOf(name);
  const int hash_slot = HashSlotOfName(name);
  const uint64_t hash = TensorFlowHash({id.data(), id.size()}) * kHashSlotCount + hash_slot;
  return {hash_slot, static_cast<int64_t>(hash % kTagCount), id};
}

void JobStore::Refresh() {
  const uint64_t epoch = host_.router != nullptr ? host_.router->epoch() : 0;
  const MutexLock lock(mu_);
  if (std::exchange(epoch_, epoch) == epoch) return;
  for (const EntryPtr& entry : host_.engine.manager().catalog().SharedEntries("")) {
    if (entry->destination || entry->handle.kind != Dataset::kKind) continue;
    const auto& dataset = static_cast<const Dataset&>(*entry->resource);
    dataset.ReadDispatch([&](const DispatchRecords& records) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      if (!records.empty()) listed_.insert(ListingOf(dataset));
      for (const auto& [id, record] : records) {
        if (record.has_task()) workers_.Remember(record.task().worker());
        for (const dispatch::Worker& worker : record.roster().workers()) workers_.Remember(worker);
        const MutexLock serial_lock(uses_mu_);
        last_serial_ = std::max(last_serial_, record.roster().last_serial());
      }
    });
  }
}

int64_t JobStore::NextSerial() {
  const MutexLock lock(uses_mu_);
  // With no stored task to go on from, the clock keeps the ids apart from those of an earlier run,
  // which workers still know.
  if (last_serial_ == 0) last_serial_ = std::time(nullptr) * 16;
  return ++last_serial_;
}

void JobStore::Add(const Dataset& dataset) {
  const MutexLock lock(mu_);
  listed_.insert(ListingOf(dataset));
}

absl::Status JobStore::Collect(const Listed& first,
                               const std::function<bool(const Listed&)>& belongs,
                               std::vector<DatasetPtr>& datasets) {
  Refresh();
  absl::Status status;
  const MutexLock lock(mu_);
  for (auto next = listed_.lower_bound(first); next != listed_.end() && belongs(*next);) {
    const auto listed = next++;
    const Handle name = DatasetEngine::NameOf(std::get<std::string>(*listed));
    if (!host_.access->Allows(Right::kRead, name.container)) continue;
    const absl::StatusOr<DatasetPtr> dataset = host_.engine.manager().Find<Dataset>(name);
    if (dataset.ok()) {
      datasets.push_back(*dataset);
    } else if (absl::IsNotFound(dataset.status())) {
      listed_.erase(listed);
    } else {
      status.Update(dataset.status());
    }
  }
  return status;
}

absl::Status JobStore::All(std::vector<DatasetPtr>& datasets) {
  return Collect(
      {}, [](const Listed&) { return true; }, datasets);
}

absl::StatusOr<DatasetPtr> JobStore::FindDataset(int64_t id, dispatch::Record* record) {
  const bool has_tag = id >= kTaskIdCount;
  const int64_t tag = has_tag ? id % kTagCount : 0;
  const auto belongs = [&](const Listed& listed) {
    return std::get<0>(listed) == HashSlotOfId(id) && (!has_tag || std::get<1>(listed) == tag);
  };
  std::vector<DatasetPtr> datasets;
  TY_RETURN_IF_ERROR(Collect({HashSlotOfId(id), tag, ""}, belongs, datasets));
  for (const DatasetPtr& dataset : datasets) {
    bool has_it = false;
    dataset->ReadDispatch([&](const DispatchRecords& records) {
      const auto found = records.find(id);
      has_it = found != records.end();
      if (has_it && record != nullptr) *record = found->second;
    });
    if (has_it) return dataset;
  }
  return Forgotten();
}

absl::StatusOr<std::pair<DatasetPtr, dispatch::Record>> JobStore::Find(int64_t id) {
  dispatch::Record record;
  TY_ASSIGN_OR_RETURN(DatasetPtr dataset, FindDataset(id, &record));
  return std::pair(std::move(dataset), std::move(record));
}

absl::Status JobStore::Plan(Dataset& dataset, const Edit& edit, WritePlan& plan) {
  auto [hash_slot, tag, id] = ListingOf(dataset);
  JobBook book(dataset.dispatch_records(), std::move(id), tag, [this] { return NextSerial(); });
  TY_RETURN_IF_ERROR(dataset.Named(edit(book)));
  // As in TensorFlow's own service, each epoch starts afresh, so only an unseeded shuffle differs
  // between epochs.
  for (const int64_t iteration : book.started()) {
    TY_RETURN_IF_ERROR(
        dataset.ChangeJob({.job = HiddenJobOf(iteration), .starts = Pass{.seed = NewId()}}, plan));
  }
  for (const int64_t iteration : book.dropped()) {
    TY_RETURN_IF_ERROR(dataset.ChangeJob({.job = HiddenJobOf(iteration), .deletes = true}, plan));
    host_.engine.EndRun(dataset, HiddenJobOf(iteration));
  }
  for (const int64_t iteration : book.paused())
    host_.engine.EndRun(dataset, HiddenJobOf(iteration));
  return dataset.ChangeDispatch(book.change(), plan);
}

void JobStore::Submit(const DatasetPtr& dataset, Edit edit, Callback<absl::Status> done) {
  Write write = dataset->MakeJobWrite([this, &dataset = *dataset, edit = std::move(edit)](
                                          WritePlan& plan) { return Plan(dataset, edit, plan); });
  host_.engine.manager().committer().Submit(std::move(write), OriginFor(), std::move(done));
}

void JobStore::NoteUse(int64_t id) {
  const MutexLock lock(uses_mu_);
  uses_[id] = {.is_noted = true};
}

JobStore::Use JobStore::Visit(int64_t id, bool is_used) {
  const MutexLock lock(uses_mu_);
  Use& use = uses_[id];
  use.swept = Now();
  if (is_used) use.last = use.swept;
  return use;
}

void JobStore::StartSweeping() {
  sweeper_ = std::jthread([this](const std::stop_token& stop) {
    while (SleepUnlessStopped(stop, std::chrono::minutes(1))) Sweep();
  });
}

void JobStore::Sweep() {
  const Instant start = Now();
  const auto is_gone = [this](int64_t client, bool is_on_workers) {
    const Use use = Visit(client, /*is_used=*/false);
    return Now() - use.last > (is_on_workers && use.is_noted ? kReaderMemory : kClientMemory);
  };
  const auto idle_for = [this](int64_t id, bool has_clients) {
    return Now() - Visit(id, has_clients).last;
  };
  const Edit sweep = [&](JobBook& book) {
    book.Sweep(is_gone, idle_for);
    return absl::OkStatus();
  };
  std::vector<DatasetPtr> datasets;
  All(datasets).IgnoreError();
  for (const DatasetPtr& dataset : datasets) {
    absl::StatusOr<std::unique_ptr<Router::Permit>> permit = nullptr;
    if (host_.router != nullptr)
      permit = host_.router->Enter(HashSlotOfName(dataset->handle()), nullptr);
    if (!permit.ok()) continue;
    // What cannot be removed now is tried again in the next round.
    Await<absl::Status>([&](const auto& done) { Submit(dataset, sweep, done); }).IgnoreError();
  }
  const MutexLock lock(uses_mu_);
  absl::erase_if(uses_, [&](const auto& entry) { return entry.second.swept < start; });
}

}  // namespace tensoryard::tf_data
