// The dispatcher's calls that TensorFlow's iterators make.
#include "base/text.h"
#include "server/tf_data/dispatcher.h"
#include "server/tf_data/graphs.h"
#include "wire/message_weight.h"

namespace tensoryard::tf_data {
namespace {

constexpr size_t kMaxJobNameBytes = 4096;
constexpr int64_t kMaxConsumers = 65'536;
constexpr int kTargetAny = 2;
constexpr int kTargetLocal = 3;
// A client whose `target_workers` is AUTO reads from such a worker only if it is in its process.
constexpr char kColocatedTag[] = "COLOCATED";
constexpr std::chrono::seconds kLongestVote(5);

absl::StatusOr<dispatch::Job> JobFrom(const tf::JobRequest& request) {
  if (request.name().size() > kMaxJobNameBytes)
    return Invalid("job_name may have at most %d bytes", kMaxJobNameBytes);
  const int sharding = request.mode().sharding();
  if (sharding < kShardingOff || sharding > kLastSharding)
    return Invalid("the sharding policy must be from 0 to %d, got %d", kLastSharding, sharding);
  const int64_t consumers = request.num_consumers();
  if (request.has_num_consumers() && (consumers < 1 || consumers > kMaxConsumers))
    return Invalid("num_consumers must be from 1 to %d, got %d", kMaxConsumers, consumers);
  dispatch::Job job;
  if (request.has_name()) job.set_name(request.name());
  if (request.has_num_consumers()) job.set_consumer_count(consumers);
  job.set_sharding(sharding);
  job.set_uses_cross_trainer_cache(request.uses_cross_trainer_cache());
  job.set_target_workers(request.target_workers());
  return job;
}

// The first option in which two jobs differ, or null.
const char* DifferenceOf(const dispatch::Job& first, const dispatch::Job& second) {
  if (first.sharding() != second.sharding()) return "processing_mode";
  if (first.consumer_count() != second.consumer_count()) return "num_consumers";
  if (first.uses_cross_trainer_cache() != second.uses_cross_trainer_cache())
    return "cross_trainer_cache";
  const bool aims_elsewhere = first.target_workers() != second.target_workers();
  return first.runs_on_workers() && aims_elsewhere ? "target_workers" : nullptr;
}

// What the job asks for that only workers can do, or null.
const char* WorkersFeatureOf(const dispatch::Job& job) {
  if (IsStatic(job)) return "a sharding policy other than OFF and DYNAMIC";
  if (job.has_consumer_count()) return "num_consumers";
  return job.uses_cross_trainer_cache() ? "a cross_trainer_cache" : nullptr;
}

}  // namespace

absl::StatusOr<std::optional<int64_t>> Dispatcher::FindJob(const Dataset& dataset,
                                                           const dispatch::Job& wanted) {
  // Consumers that call `distribute` each register a copy of the pipeline, so the job may be on
  // another dataset. All generated names are in one hash slot.
  std::vector<DatasetPtr> datasets;
  if (wanted.has_name()) jobs_.All(datasets).IgnoreError();
  const int hash_slot = HashSlotOfName(dataset.handle());
  dispatch::Record found;
  for (const DatasetPtr& each : datasets) {
    if (HashSlotOfName(each->handle()) != hash_slot) continue;
    each->ReadDispatch([&](const DispatchRecords& records) {
      for (const auto& [id, record] : records) {
        if (record.job().has_name() && record.job().name() == wanted.name()) found = record;
      }
    });
  }
  if (!found.has_job()) return std::nullopt;
  if (const char* option = DifferenceOf(found.job(), wanted))
    return Invalid("the job %s exists with another %s", Quote(wanted.name()), option);
  jobs_.NoteUse(found.id());
  return found.id();
}

absl::Status Dispatcher::Place(const Dataset& dataset, dispatch::Job& job) {
  using enum Dataset::Runner;
  TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, dataset.definition());
  const char* const feature = WorkersFeatureOf(job);
  const bool needs_workers = feature != nullptr || definition.runner == kWorkers;
  job.set_runs_on_workers(needs_workers ||
                          (definition.runner == kEither && !workers_.Attached().empty()));
  if (!job.runs_on_workers()) return absl::OkStatus();
  if (workers_.AreAllLost() && !(IsStatic(job) && host_.worker_count > 0)) {
    return workers_.Needed(absl::StatusCode::kUnimplemented,
                           feature != nullptr ? std::string("the daemon cannot serve ") + feature
                                              : "the daemon cannot run this pipeline");
  }
  if (!dataset.constants().empty())
    return absl::UnimplementedError(
        "workers cannot run a pipeline whose arrays were sent in pages");
  if (job.sharding() != kShardingDynamic) return absl::OkStatus();
  graph::Graph graph;
  const Allocator allocator = {.budget = &params().budget, .share_of_spare = 1};
  TY_ASSIGN_OR_RETURN(
      const Reservation room,
      ParseWeighed("a pipeline's graph", definition.graph.values<absl::string_view>()[0], allocator,
                   graph));
  TY_ASSIGN_OR_RETURN(const auto sources, SourcesOf(graph));
  job.mutable_sources()->Assign(sources.begin(), sources.end());
  return absl::OkStatus();
}

absl::Status Dispatcher::StoreJob(UnaryCall& call, const DatasetPtr& dataset,
                                  const dispatch::Job& job, tf::JobId& reply) {
  // Two datasets' writes are not ordered, so this claim keeps each name to one job.
  if (const MutexLock lock(shared_.mu);
      job.has_name() && !shared_.names_being_stored.insert(job.name()).second) {
    return absl::UnavailableError("another consumer is just creating the job");
  }
  const auto done = [this, &call, job](const absl::Status& status) {
    if (const MutexLock lock(shared_.mu); job.has_name())
      shared_.names_being_stored.erase(job.name());
    call.End(status);
  };
  const absl::StatusOr<std::optional<int64_t>> found = FindJob(*dataset, job);
  if (!found.ok() || found->has_value()) {
    reply.set_id(found.value_or(0).value_or(0));
    done(found.status());
    return absl::OkStatus();
  }
  jobs_.Add(*dataset);
  const auto add = [job, &reply](JobBook& book) {
    TY_ASSIGN_OR_RETURN(const int64_t id, book.AddJob(job));
    reply.set_id(id);
    return absl::OkStatus();
  };
  jobs_.Submit(dataset, add, done);
  return absl::OkStatus();
}

absl::Status Dispatcher::GetOrCreateJob(UnaryCall& call, const tf::JobRequest& request,
                                        tf::JobId& reply) {
  TY_ASSIGN_OR_RETURN(dispatch::Job job, JobFrom(request));
  TY_ASSIGN_OR_RETURN(const auto found, FindDataset(request.dataset_id()));
  TY_ASSIGN_OR_RETURN(const std::optional<int64_t> id, FindJob(*found.first, job));
  reply.set_id(id.value_or(0));
  if (id) return absl::OkStatus();
  return AfterProbe(call, request.dataset_id(),
                    [this, &call, &reply, dataset = found.first, job]() mutable {
                      TY_RETURN_IF_ERROR(dataset->Named(Place(*dataset, job)));
                      return StoreJob(call, dataset, job, reply);
                    });
}

absl::StatusOr<JobBook::Workers> Dispatcher::ChooseWorkers(const dispatch::Job& job) const {
  JobBook::Workers attached = workers_.Attached();
  if (!IsStatic(job)) return attached;
  const int64_t count = std::ssize(attached);
  if (host_.worker_count > 0) {
    if (count == host_.worker_count) return attached;
    return Error(count < host_.worker_count ? absl::StatusCode::kUnavailable
                                            : absl::StatusCode::kFailedPrecondition,
                 "static sharding needs the daemon's --worker-count of %d workers, and %d are "
                 "attached",
                 host_.worker_count, count);
  }
  const auto is_colocated = [](const dispatch::Worker& worker) {
    return std::ranges::count(worker.tags(), kColocatedTag) > 0;
  };
  if (job.target_workers() == kTargetLocal ||
      (job.target_workers() != kTargetAny && std::ranges::any_of(attached, is_colocated))) {
    return absl::FailedPreconditionError(
        "trainers that each read a static shard from a worker of their own must agree on the "
        "number of shards; start the daemon with --worker-count");
  }
  if (count > 0) return attached;
  TY_RETURN_IF_ERROR(CheckCanFinish({}));
  return absl::UnavailableError("static sharding is waiting for a worker to return");
}

absl::Status Dispatcher::GetOrCreateIteration(UnaryCall& call, const tf::IterationRequest& request,
                                              tf::ClientId& reply) {
  TY_ASSIGN_OR_RETURN(const auto found, jobs_.Find(request.job_id()));
  jobs_.NoteUse(request.job_id());
  const auto tasks = std::make_shared<std::vector<tf::Assignment>>();
  const auto join = [this, &request, &reply, job = found.second.job(), tasks](JobBook& book) {
    tasks->clear();
    TY_ASSIGN_OR_RETURN(const int64_t id, book.Join(
                                              request.job_id(), request.repetition(),
                                              [&] { return ChooseWorkers(job); }, *tasks));
    reply.set_id(id);
    return absl::OkStatus();
  };
  const auto submit = [this, &call, dataset = found.first, join, tasks] {
    jobs_.Submit(dataset, join, [this, &call, tasks](const absl::Status& status) {
      status.ok() ? workers_.Send(*tasks, [&call] { call.End(absl::OkStatus()); })
                  : call.End(status);
    });
  };
  found.second.job().runs_on_workers() ? workers_.Probe(submit) : submit();
  return call.Later();
}

// Ending the epoch without a lost worker's elements would shorten it silently.
absl::Status Dispatcher::CheckCanFinish(const StringList& awaited_workers) const {
  const auto is_lost = std::bind_front(&Workers::IsLost, &workers_);
  if (awaited_workers.empty() ? !workers_.AreAllLost()
                              : !std::ranges::all_of(awaited_workers, is_lost))
    return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "the epoch cannot end: %s has been silent for the daemon's --worker-timeout of %d s",
               awaited_workers.empty() ? "every worker" : "the worker " + Quote(awaited_workers[0]),
               host_.worker_timeout.count());
}

void Dispatcher::ListOwnTasks(int64_t own, tf::Heartbeat& reply) const {
  tf::TransferServer server;
  server.set_protocol("grpc");
  server.set_address(host_.advertised);
  // List a second, empty task beside the client's own. Its id is a bare hash slot.
  for (const int64_t id : {own, int64_t{HashSlotOfId(own)}}) {
    tf::Heartbeat::Task& task = *reply.add_tasks();
    task.set_id(id);
    task.set_worker_address(host_.advertised);
    task.add_transfer_servers(server.SerializeAsString());
    // A client that has skipped a task with this tag stops right at the last element, instead of
    // up to a second later at its next heartbeat.
    if (id != own) task.add_worker_tags(kColocatedTag);
  }
}

absl::Status Dispatcher::ClientHeartbeat(UnaryCall& call, const tf::ClientReport& request,
                                         tf::Heartbeat& reply) {
  TY_ASSIGN_OR_RETURN(const auto found, jobs_.Find(request.id()));
  found.first->NoteUse();
  jobs_.NoteUse(request.id());
  const auto report = [this, &request, &reply](JobBook& book) {
    reply.Clear();
    TY_RETURN_IF_ERROR(book.Report(request, reply));
    const auto [iteration, is_on_workers] = book.IterationOf(request.id()).value();
    if (!is_on_workers) ListOwnTasks(book.OwnTaskOf(request.id(), host_.advertised), reply);
    if (!is_on_workers || reply.is_finished()) return absl::OkStatus();
    return CheckCanFinish(book.AwaitedWorkers(iteration));
  };
  jobs_.Submit(found.first, report, Ending(call));
  return call.Later();
}

// Coordinated consumers skip a task whose worker is down, but only if all do so in the same round.
absl::Status Dispatcher::MaybeRemoveTask(UnaryCall& call, const tf::RemovalRequest& request,
                                         tf::RemovalReply& reply) {
  const auto found = jobs_.Find(request.task_id());
  reply.set_is_removed(true);
  if (!found.ok()) return absl::IsNotFound(found.status()) ? absl::OkStatus() : found.status();
  const auto cancellation = std::make_shared<Cancellation>();
  TY_RETURN_IF_ERROR(call.Open(cancellation, /*waits=*/true));
  const std::array<int64_t, 3> vote = {request.task_id(), request.round(), request.consumer()};
  {
    const MutexLock lock(shared_.mu);
    shared_.removal_votes.insert(vote);
  }
  const auto count_votes = [this, vote, &reply](JobBook& book) {
    const std::optional<int64_t> consumers = book.ConsumersOf(vote[0]);
    if (consumers == 0) return absl::FailedPreconditionError("the task has no num_consumers");
    const MutexLock lock(shared_.mu);
    int64_t voter = 0;
    while (voter < consumers && shared_.removal_votes.contains({vote[0], vote[1], voter})) ++voter;
    reply.set_is_removed(voter == consumers.value_or(0));
    if (consumers && reply.is_removed()) book.RemoveTask(vote[0]);
    return absl::OkStatus();
  };
  Dataset& dataset = *found->first;
  const auto attempt = [this, &dataset, &reply, count_votes,
                        end = Now() + kLongestVote](WritePlan& plan) -> absl::StatusOr<bool> {
    TY_RETURN_IF_ERROR(jobs_.Plan(dataset, count_votes, plan));
    return reply.is_removed() || Now() >= end;
  };
  host_.engine.manager().committer().Submit(
      dataset.Await(Dataset::kDispatchPrefix, attempt, [] { return "the other consumers"; }),
      JobStore::OriginFor(cancellation), [this, &call, vote](const absl::Status& status) {
        {
          const MutexLock lock(shared_.mu);
          shared_.removal_votes.erase(shared_.removal_votes.find(vote));
        }
        call.End(status);
      });
  return call.Later();
}

absl::Status Dispatcher::ReleaseIterationClient(UnaryCall& call, const tf::ClientId& request,
                                                tf::Nothing&) {
  const auto found = jobs_.Find(request.id());
  if (!found.ok()) return absl::OkStatus();
  const auto release = [&request](JobBook& book) {
    book.Release(request.id());
    return absl::OkStatus();
  };
  jobs_.Submit(found->first, release, Ending(call));
  return call.Later();
}

}  // namespace tensoryard::tf_data
