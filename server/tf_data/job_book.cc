#include "server/tf_data/job_book.h"

#include <algorithm>
#include <set>

namespace tensoryard::tf_data {
namespace {

using dispatch::Record;

// No file has this path. A worker logs it, and asks the daemon for the graph.
constexpr char kGraphPath[] = "/dev/null/tensoryard sends the graph on request";

}  // namespace

absl::Status Forgotten() {
  return absl::NotFoundError(
      "the daemon no longer knows this iteration: it was long unused, or its dataset has been "
      "deleted, restored, or lost in a restart at `memory` durability");
}

const Record& JobBook::At(int64_t id) const {
  for (const DispatchRecords* records : {&changed_, &stored_}) {
    if (const auto found = records->find(id); found != records->end()) return found->second;
  }
  return Record::default_instance();
}

const dispatch::Job& JobBook::JobOf(int64_t iteration) const {
  return At(At(iteration).iteration().job()).job();
}

std::vector<int64_t> JobBook::Select(const std::function<bool(const Record&)>& matches) const {
  std::vector<int64_t> ids;
  for (const auto& [id, record] : stored_) {
    if (matches(changed_.contains(id) ? At(id) : record)) ids.push_back(id);
  }
  return ids;
}

Record& JobBook::Edit(int64_t id) {
  Record& record = changed_.try_emplace(id, At(id)).first->second;
  record.set_id(id);
  return record;
}

void JobBook::Erase(int64_t id) { Edit(id).clear_kind(); }

dispatch::Change JobBook::change() const {
  dispatch::Change change;
  for (const auto& [id, record] : changed_) *change.add_records() = record;
  return change;
}

absl::StatusOr<int64_t> JobBook::FreeId() const {
  if (stored_.size() >= kMaxRecords) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "it has %d of TensorFlow's jobs, epochs, tasks and iterators, which is the limit",
                 kMaxRecords);
  }
  constexpr int64_t kRandomIdCount = kIdCount / kTagCount / 2;
  int64_t id = 0;
  do {
    id = (kRandomIdCount + static_cast<int64_t>(NewId() % kRandomIdCount)) * kTagCount + tag_;
  } while (stored_.contains(id) || changed_.contains(id));
  return id;
}

absl::StatusOr<int64_t> JobBook::AddJob(dispatch::Job job) {
  TY_ASSIGN_OR_RETURN(const int64_t id, FreeId());
  *Edit(id).mutable_job() = std::move(job);
  return id;
}

absl::StatusOr<int64_t> JobBook::Join(int64_t job_id, int64_t repetition,
                                      const std::function<absl::StatusOr<Workers>()>& choose,
                                      std::vector<tf::Assignment>& started) {
  if (!At(job_id).has_job()) return Forgotten();
  const dispatch::Job& job = At(job_id).job();
  std::vector<int64_t> found = Select([&](const Record& record) {
    return record.iteration().job() == job_id && record.iteration().repetition() == repetition;
  });
  if (found.empty()) {
    TY_ASSIGN_OR_RETURN(const int64_t id, FreeId());
    found.push_back(id);
    dispatch::Iteration& iteration = *Edit(id).mutable_iteration();
    iteration.set_job(job_id);
    iteration.set_repetition(repetition);
    for (int i = 0; i < job.sources_size(); ++i) iteration.add_positions();
    if (job.runs_on_workers()) {
      TY_ASSIGN_OR_RETURN(const Workers workers, choose());
      for (const dispatch::Worker& worker : workers) {
        AddTask(id, worker);
        if (IsStatic(job)) iteration.add_shards(worker.address());
      }
      for (const int64_t task : iteration.tasks()) started.push_back(Describe(task));
      NoteWorkers(workers);
    } else {
      started_.push_back(id);
    }
  }
  TY_ASSIGN_OR_RETURN(const int64_t client, FreeId());
  Edit(client).mutable_client()->set_iteration(found.front());
  return client;
}

int64_t JobBook::AddTask(int64_t iteration_id, const dispatch::Worker& worker) {
  constexpr int64_t kSerialCount = kTaskIdCount / kHashSlotCount - 1;
  int64_t serial = 0;
  int64_t id = 0;
  do {
    serial = next_serial_();
    id = (serial % kSerialCount + 1) * kHashSlotCount + HashSlotOfId(tag_);
  } while (At(id).has_task());
  Edit(kRosterId).mutable_roster()->set_last_serial(serial);
  dispatch::Task& task = *Edit(id).mutable_task();
  task.set_iteration(iteration_id);
  *task.mutable_worker() = worker;
  dispatch::Iteration& iteration = *Edit(iteration_id).mutable_iteration();
  iteration.add_tasks(id);
  iteration.set_has_had_tasks(true);
  return id;
}

void JobBook::NoteWorkers(const Workers& workers) {
  if (workers.empty()) return;
  Edit(kRosterId).mutable_roster()->mutable_workers()->Assign(workers.begin(), workers.end());
}

tf::Assignment JobBook::Describe(int64_t id) const {
  const dispatch::Task& task = At(id).task();
  const dispatch::Job& job = JobOf(task.iteration());
  tf::Assignment assignment;
  assignment.set_graph_path(kGraphPath);
  assignment.set_dataset_id(dataset_id_);
  assignment.set_task_id(id);
  assignment.set_iteration_id(task.iteration());
  assignment.set_worker_address(task.worker().address());
  assignment.mutable_mode()->set_sharding(job.sharding());
  assignment.set_source_count(job.sources_size());
  assignment.set_uses_cross_trainer_cache(job.uses_cross_trainer_cache());
  if (job.has_consumer_count()) assignment.set_num_consumers(job.consumer_count());
  if (IsStatic(job)) {
    const auto& shards = At(task.iteration()).iteration().shards();
    assignment.set_worker_count(shards.size());
    assignment.set_worker_index(std::ranges::find(shards, task.worker().address()) -
                                shards.begin());
  }
  return assignment;
}

std::vector<tf::Assignment> JobBook::Assign(const dispatch::Worker& worker,
                                            const Workers& attached) {
  std::vector<tf::Assignment> assignments;
  const auto is_open = [](const Record& record) {
    return record.has_iteration() && !record.iteration().is_finished();
  };
  for (const int64_t id : Select(is_open)) {
    const dispatch::Job& job = JobOf(id);
    const dispatch::Iteration& iteration = At(id).iteration();
    const auto own = std::ranges::find(iteration.tasks(), worker.address(), [&](int64_t task) {
      return At(task).task().worker().address();
    });
    if (own != iteration.tasks().end()) {
      if (!At(*own).task().is_finished()) assignments.push_back(Describe(*own));
      continue;
    }
    const bool has_shard = std::ranges::count(iteration.shards(), worker.address()) > 0;
    if (!job.runs_on_workers() || (IsStatic(job) && !has_shard)) continue;
    // Coordinated consumers must all start to read a task in the same round.
    const bool is_pending = job.has_consumer_count() && iteration.has_had_tasks();
    const int64_t task = AddTask(id, worker);
    Edit(task).mutable_task()->set_is_pending(is_pending);
    assignments.push_back(Describe(task));
    NoteWorkers(attached);
  }
  return assignments;
}

absl::StatusOr<std::pair<int64_t, bool>> JobBook::IterationOf(int64_t client) const {
  const int64_t id = At(client).client().iteration();
  if (!At(id).has_iteration()) return Forgotten();
  return std::pair(id, JobOf(id).runs_on_workers());
}

void JobBook::Negotiate(int64_t id, const tf::ClientReport& report) {
  const dispatch::Task& before = At(id).task();
  if (report.has_blocked_round() && report.blocked_round() <= before.first_round()) {
    if (std::ranges::count(before.agreeing_clients(), report.id()) > 0) return;
    dispatch::Task& task = *Edit(id).mutable_task();
    task.add_agreeing_clients(report.id());
    task.set_is_pending(task.agreeing_clients_size() < JobOf(task.iteration()).consumer_count());
  } else if (report.round() >= before.first_round()) {
    // The client has started that round. Propose one that is ever further ahead.
    dispatch::Task& task = *Edit(id).mutable_task();
    task.set_first_round(std::min(report.round(), INT64_MAX / 2) + (2 << task.postponements()));
    task.set_postponements(std::min(task.postponements() + 1, 20));
    task.clear_agreeing_clients();
  }
}

absl::Status JobBook::Report(const tf::ClientReport& report, tf::Heartbeat& reply) {
  TY_ASSIGN_OR_RETURN(const auto found, IterationOf(report.id()));
  const dispatch::Iteration& iteration = At(found.first).iteration();
  reply.set_is_finished(iteration.is_finished());
  const auto pending = std::ranges::find_if(iteration.tasks(),
                                            [&](int64_t id) { return At(id).task().is_pending(); });
  if (pending != iteration.tasks().end()) Negotiate(*pending, report);
  for (const int64_t id : iteration.tasks()) {
    const dispatch::Task& task = At(id).task();
    if (task.is_pending()) {
      reply.set_round_to_block(task.first_round());
      break;
    }
    tf::Heartbeat::Task& listed = *reply.add_tasks();
    listed.set_id(id);
    listed.set_iteration_id(found.first);
    listed.set_first_round(task.first_round());
    listed.set_worker_address(task.worker().address());
    listed.set_worker_uid(task.worker().uid());
    *listed.mutable_worker_tags() = task.worker().tags();
    *listed.mutable_transfer_servers() = task.worker().transfer_servers();
  }
  return absl::OkStatus();
}

int64_t JobBook::OwnTaskOf(int64_t id, const std::string& address) {
  if (At(id).client().address() != address) {
    dispatch::Client& client = *Edit(id).mutable_client();
    client.set_address(address);
    client.set_moves((client.moves() + 1) % (INT64_MAX / kIdCount));
  }
  return id + At(id).client().moves() * kIdCount;
}

StringList JobBook::AwaitedWorkers(int64_t iteration) const {
  StringList addresses;
  for (const int64_t id : At(iteration).iteration().tasks()) {
    const dispatch::Task& task = At(id).task();
    if (!task.is_finished()) addresses.push_back(task.worker().address());
  }
  return addresses;
}

absl::Status JobBook::FinishIteration(int64_t id) {
  if (!At(id).has_iteration()) return Forgotten();
  if (At(id).iteration().is_finished()) return absl::OkStatus();
  if (!JobOf(id).runs_on_workers()) dropped_.push_back(id);
  dispatch::Iteration& iteration = *Edit(id).mutable_iteration();
  for (const int64_t task : iteration.tasks()) Erase(task);
  iteration.clear_tasks();
  iteration.clear_shards();
  iteration.set_is_finished(true);
  return absl::OkStatus();
}

void JobBook::FinishTask(int64_t id, const std::string& address) {
  const dispatch::Task& task = At(id).task();
  if (!At(id).has_task() || task.is_finished() || task.worker().address() != address) return;
  const int64_t iteration = task.iteration();
  Edit(id).mutable_task()->set_is_finished(true);
  if (AwaitedWorkers(iteration).empty()) FinishIteration(iteration).IgnoreError();
}

absl::StatusOr<std::optional<int64_t>> JobBook::TakeSplit(const tf::SplitRequest& request) {
  const int64_t id = request.iteration_id();
  if (!At(id).has_iteration()) return Forgotten();
  const dispatch::Iteration& iteration = At(id).iteration();
  const int count = std::min(iteration.positions_size(), JobOf(id).sources_size());
  if (request.source() < 0 || request.source() >= count || request.repetition() == INT64_MAX)
    return Invalid("the iteration has %d sources of splits, and no source %d", count,
                   request.source());
  const auto number = static_cast<int>(request.source());
  if (iteration.is_finished() || request.repetition() < iteration.positions(number).repetition())
    return std::nullopt;
  dispatch::Iteration::Position& position =
      *Edit(id).mutable_iteration()->mutable_positions(number);
  // A worker may repeat a source before its end, as it does with the longer input of a zip.
  const int64_t index = request.repetition() == position.repetition() ? position.index() : 0;
  const dispatch::Source& source = JobOf(id).sources(number);
  const bool is_end = index >= source.count();
  position.set_repetition(request.repetition() + (is_end ? 1 : 0));
  position.set_index(is_end ? 0 : index + 1);
  if (is_end) return std::nullopt;
  return static_cast<int64_t>(source.start() + __int128{index} * source.step());
}

std::optional<int64_t> JobBook::ConsumersOf(int64_t task) const {
  if (!At(task).has_task()) return std::nullopt;
  return JobOf(At(task).task().iteration()).consumer_count();
}

void JobBook::RemoveTask(int64_t id) {
  auto& tasks = *Edit(At(id).task().iteration()).mutable_iteration()->mutable_tasks();
  tasks.erase(std::remove(tasks.begin(), tasks.end(), id), tasks.end());
  Erase(id);
}

void JobBook::EraseIteration(int64_t id) {
  FinishIteration(id).IgnoreError();
  Erase(id);
}

void JobBook::EraseJob(int64_t id) {
  for (const int64_t iteration :
       Select([&](const Record& record) { return record.iteration().job() == id; })) {
    EraseIteration(iteration);
  }
  Erase(id);
}

void JobBook::Release(int64_t client) {
  if (!At(client).has_client()) return;
  const int64_t iteration = At(client).client().iteration();
  Erase(client);
  const auto reads_it = [&](const Record& record) {
    return record.has_client() && record.client().iteration() == iteration;
  };
  if (!At(iteration).has_iteration() || !Select(reads_it).empty()) return;
  JobOf(iteration).has_name() ? paused_.push_back(iteration)
                              : EraseJob(At(iteration).iteration().job());
}

void JobBook::Sweep(
    const std::function<bool(int64_t client, bool is_on_workers)>& is_gone,
    const std::function<Instant::duration(int64_t id, bool has_clients)>& idle_for) {
  std::set<int64_t> used;
  for (const int64_t client : Select(&Record::has_client)) {
    const int64_t iteration = At(client).client().iteration();
    if (is_gone(client, JobOf(iteration).runs_on_workers())) {
      Erase(client);
    } else {
      used.insert({iteration, At(iteration).iteration().job()});
    }
  }
  std::set<int64_t> expired_jobs;
  for (const int64_t job : Select(&Record::has_job)) {
    if (idle_for(job, used.contains(job)) > kJobMemory) expired_jobs.insert(job);
  }
  for (const int64_t id : Select(&Record::has_iteration)) {
    const dispatch::Iteration& iteration = At(id).iteration();
    const bool can_restart = JobOf(id).runs_on_workers() && JobOf(id).sources().empty();
    const Instant::duration memory = can_restart ? kTaskMemory : kJobMemory;
    if (expired_jobs.contains(iteration.job()) ||
        (!iteration.is_finished() && idle_for(id, used.contains(id)) > memory)) {
      EraseIteration(id);
    }
  }
  for (const int64_t job : expired_jobs) Erase(job);
}

}  // namespace tensoryard::tf_data
