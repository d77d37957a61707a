// The dispatcher's calls that TensorFlow's workers make. In a cluster, a worker calls one daemon
// and has tasks from every shard, so its heartbeats and updates are passed to all of them.
#include "absl/container/flat_hash_set.h"
#include "server/tf_data/after_all.h"
#include "server/tf_data/dispatcher.h"

namespace tensoryard::tf_data {
namespace {

constexpr size_t kMaxWorkerBytes = 4096;
constexpr int kMaxReportedTasks = 100'000;
constexpr std::chrono::seconds kLongestBroadcast(5);

absl::Status CheckTaskCount(int count) {
  if (count <= kMaxReportedTasks) return absl::OkStatus();
  return Invalid("a worker may report at most %d tasks, got %d", kMaxReportedTasks, count);
}

bool IsBusy(const Dataset& dataset) {
  bool is_busy = false;
  dataset.ReadDispatch([&](const DispatchRecords& records) {
    is_busy = std::ranges::any_of(records, [](const auto& entry) {
      return entry.second.has_iteration() && !entry.second.iteration().is_finished();
    });
  });
  return is_busy;
}

// The status after which a worker asks again.
absl::Status TryAgain() {
  return absl::UnavailableError("a shard or a dataset cannot be used now");
}

}  // namespace

void Dispatcher::EditBusyDatasets(std::vector<int64_t> tasks,
                                  const std::function<void(const Dataset&, JobBook&)>& edit,
                                  Callback<std::optional<std::vector<int64_t>>> done) {
  using Permit = absl::StatusOr<std::unique_ptr<Router::Permit>>;
  const auto permits = std::make_shared<std::map<int, Permit>>();
  const auto serves = [&](int hash_slot) {
    if (host_.router == nullptr) return true;
    if (!permits->contains(hash_slot))
      (*permits)[hash_slot] = host_.router->Enter(hash_slot, nullptr);
    return (*permits)[hash_slot].ok();
  };
  // The permits come first, so that the list below has every dataset of the tasks' hash slots.
  std::erase_if(tasks, [&](int64_t task) { return !serves(HashSlotOfId(task)); });
  std::vector<DatasetPtr> datasets;
  if (!jobs_.All(datasets).ok()) tasks.clear();
  std::erase_if(datasets, [&](const DatasetPtr& dataset) {
    return !IsBusy(*dataset) || !serves(HashSlotOfName(dataset->handle()));
  });
  const auto one_done = AfterAll(datasets.size(), [permits, tasks = std::move(tasks),
                                                   done = std::move(done)](absl::Status status) {
    for (const auto& [hash_slot, permit] : std::exchange(*permits, {})) {
      if (permit.ok()) status.Update((*permit)->Check(absl::OkStatus()));
    }
    done(status.ok() ? std::optional(tasks) : std::nullopt);
  });
  for (const DatasetPtr& dataset : datasets) {
    const auto run = [edit, &dataset = *dataset](JobBook& book) {
      edit(dataset, book);
      return absl::OkStatus();
    };
    jobs_.Submit(dataset, run, one_done);
  }
}

void Dispatcher::AssignTasks(const dispatch::Worker& worker, const tf::WorkerReport& request,
                             tf::Assignments& reply, Callback<absl::Status> done) {
  struct Found {
    Mutex mu;
    std::map<const Dataset*, std::vector<tf::Assignment>> tasks;
  };
  const auto found = std::make_shared<Found>();
  const auto assign = [worker, attached = std::make_shared<JobBook::Workers>(workers_.Attached()),
                       found](const Dataset& dataset, JobBook& book) {
    std::vector<tf::Assignment> tasks = book.Assign(worker, *attached);
    const MutexLock lock(found->mu);
    found->tasks[&dataset] = std::move(tasks);
  };
  auto answer = [found, &request, &reply,
                 done = std::move(done)](const std::optional<std::vector<int64_t>>& answered_for) {
    if (!answered_for) return done(TryAgain());
    const absl::flat_hash_set<int64_t> held(request.tasks().begin(), request.tasks().end());
    absl::flat_hash_set<int64_t> assigned;
    for (const auto& [dataset, tasks] : found->tasks) {
      for (const tf::Assignment& task : tasks) {
        assigned.insert(task.task_id());
        if (!held.contains(task.task_id())) *reply.add_new_tasks() = task;
      }
    }
    for (const int64_t task : *answered_for) {
      if (!assigned.contains(task)) reply.add_tasks_to_delete(task);
    }
    reply.set_is_attached(true);
    done(absl::OkStatus());
  };
  EditBusyDatasets({request.tasks().begin(), request.tasks().end()}, assign, std::move(answer));
}

absl::Status Dispatcher::WorkerHeartbeat(UnaryCall& call, const tf::WorkerReport& request,
                                         tf::Assignments& reply) {
  TY_RETURN_IF_ERROR(CheckTaskCount(request.tasks_size()));
  dispatch::Worker worker;
  worker.set_address(request.address());
  worker.set_host(routing().is_for_peers ? request.host() : call.peer_host());
  worker.set_uid(request.uid());
  *worker.mutable_tags() = request.tags();
  *worker.mutable_transfer_servers() = request.transfer_servers();
  if (worker.ByteSizeLong() > kMaxWorkerBytes)
    return Invalid("a worker's addresses and tags may take at most %d bytes", kMaxWorkerBytes);
  if (broadcasts()) {
    const auto passed = std::make_shared<tf::WorkerReport>(request);
    passed->set_host(worker.host());
    // A shard that is down must not keep the worker from the other shards' tasks.
    host_.router->Broadcast("DispatcherService/WorkerHeartbeat", *passed,
                            std::make_shared<Cancellation>(Now() + kLongestBroadcast), reply,
                            [&call, &reply, passed](const absl::Status& status) {
                              if (reply.is_attached()) return call.End(absl::OkStatus());
                              call.End(absl::IsDeadlineExceeded(status) ? TryAgain() : status);
                            });
    return call.Later();
  }
  workers_.Attach(worker, [this, &call, &request, &reply, worker](const absl::Status& status) {
    status.ok() ? AssignTasks(worker, request, reply, Ending(call)) : call.End(status);
  });
  return call.Later();
}

absl::Status Dispatcher::WorkerUpdate(UnaryCall& call, const tf::Progress& request,
                                      tf::ProgressReply& reply) {
  TY_RETURN_IF_ERROR(CheckTaskCount(request.tasks_size()));
  std::vector<int64_t> finished;
  for (const tf::Progress::Task& task : request.tasks()) {
    if (task.is_finished()) finished.push_back(task.id());
  }
  const auto end = [this, &call, &reply, count = std::ssize(finished)] {
    const bool is_whole = routing().is_for_peers || reply.noted_tasks_size() >= count;
    call.End(is_whole ? absl::OkStatus() : TryAgain());
  };
  if (broadcasts()) {
    host_.router->Broadcast("DispatcherService/WorkerUpdate", request,
                            std::make_shared<Cancellation>(Now() + kLongestBroadcast), reply,
                            [end](const absl::Status&) { end(); });
    return call.Later();
  }
  const auto finish = [&request](const Dataset&, JobBook& book) {
    for (const tf::Progress::Task& task : request.tasks()) {
      if (task.is_finished()) book.FinishTask(task.id(), request.worker_address());
    }
  };
  EditBusyDatasets(std::move(finished), finish,
                   [&reply, end](const std::optional<std::vector<int64_t>>& noted) {
                     if (noted) reply.mutable_noted_tasks()->Assign(noted->begin(), noted->end());
                     end();
                   });
  return call.Later();
}

absl::Status Dispatcher::GetSplit(UnaryCall& call, const tf::SplitRequest& request,
                                  tf::SplitReply& reply) {
  TY_ASSIGN_OR_RETURN(const DatasetPtr dataset, jobs_.FindDataset(request.iteration_id()));
  const auto take = [&request, &reply](JobBook& book) {
    TY_ASSIGN_OR_RETURN(const std::optional<int64_t> split, book.TakeSplit(request));
    reply.Clear();
    split ? ToProto(Tensor::Scalar(*split), *reply.mutable_split()) : reply.set_is_end(true);
    return absl::OkStatus();
  };
  jobs_.Submit(dataset, take, Ending(call));
  return call.Later();
}

}  // namespace tensoryard::tf_data
