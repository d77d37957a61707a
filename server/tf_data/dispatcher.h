// The gRPC service of the tf.data service's dispatcher.
#pragma once

#include <map>
#include <set>

#include "server/rpc/routed_service.h"
#include "server/tf_data/job_store.h"

namespace tensoryard::tf_data {

// The state that all services of a door share.
struct Shared {
  const Host host;
  Workers workers{host};
  JobStore jobs{host, workers};

  Mutex mu;
  std::set<std::string> names_being_stored ABSL_GUARDED_BY(mu);  // Of jobs.
  // The task, round and consumer of each call that is waiting in MaybeRemoveTask.
  std::multiset<std::array<int64_t, 3>> removal_votes ABSL_GUARDED_BY(mu);
};

// For RoutedService::AddRouted. JobStore checks the rights when it finds the id's dataset.
template <auto kId, typename Request>
absl::StatusOr<int> RouteById(const Access&, const Request& request) {
  return HashSlotOfId((request.*kId)());
}

class Dispatcher final : public RoutedService {
 public:
  Dispatcher(const Params& params, const Options& routing, Shared& shared);

 private:
  // The calls about datasets, in dataset_calls.cc.
  absl::Status GetVersion(UnaryCall&, const tf::Nothing&, tf::Version& reply);
  absl::Status GetDataServiceConfig(UnaryCall&, const tf::Nothing&, tf::Nothing&);
  absl::Status GetOrRegisterDataset(UnaryCall& call, const tf::Registration& request,
                                    tf::DatasetId& reply);
  absl::Status GetDataServiceMetadata(UnaryCall&, const tf::DatasetId& request,
                                      tf::MetadataReply& reply);
  absl::Status DisableCompressionAtRuntime(UnaryCall&, const tf::DatasetId& request,
                                           tf::CompressionReply& reply);
  absl::Status GetDatasetDef(UnaryCall& call, const tf::DatasetId& request, tf::DatasetReply&);

  absl::Status Register(UnaryCall& call, const tf::Registration& request, tf::DatasetId& reply,
                        std::shared_ptr<const Cancellation> cancellation);
  absl::StatusOr<std::pair<DatasetPtr, Dataset::Definition>> FindDataset(const std::string& id);
  // Probes the workers, and then runs `rest` on a thread that may take long. `rest` has a handler's
  // contract, except that it need not call Later.
  absl::Status AfterProbe(UnaryCall& call, const std::string& dataset_id,
                          std::function<absl::Status()> rest);

  // The calls of iterators, in client_calls.cc.
  absl::Status GetOrCreateJob(UnaryCall& call, const tf::JobRequest& request, tf::JobId& reply);
  absl::Status GetOrCreateIteration(UnaryCall& call, const tf::IterationRequest& request,
                                    tf::ClientId& reply);
  absl::Status ClientHeartbeat(UnaryCall& call, const tf::ClientReport& request,
                               tf::Heartbeat& reply);
  absl::Status MaybeRemoveTask(UnaryCall& call, const tf::RemovalRequest& request,
                               tf::RemovalReply& reply);
  absl::Status ReleaseIterationClient(UnaryCall& call, const tf::ClientId& request, tf::Nothing&);

  // The id of the stored job with the name of `wanted`, on a dataset in the hash slot of `dataset`.
  absl::StatusOr<std::optional<int64_t>> FindJob(const Dataset& dataset,
                                                 const dispatch::Job& wanted);
  // Decides whether workers run `job`, and finds its sources.
  absl::Status Place(const Dataset& dataset, dispatch::Job& job);
  absl::Status StoreJob(UnaryCall& call, const DatasetPtr& dataset, const dispatch::Job& job,
                        tf::JobId& reply);
  absl::StatusOr<JobBook::Workers> ChooseWorkers(const dispatch::Job& job) const;
  absl::Status CheckCanFinish(const StringList& awaited_workers) const;
  void ListOwnTasks(int64_t own, tf::Heartbeat& reply) const;

  // The calls of workers, in worker_calls.cc.
  absl::Status WorkerHeartbeat(UnaryCall& call, const tf::WorkerReport& request,
                               tf::Assignments& reply);
  absl::Status WorkerUpdate(UnaryCall& call, const tf::Progress& request, tf::ProgressReply& reply);
  absl::Status GetSplit(UnaryCall& call, const tf::SplitRequest& request, tf::SplitReply& reply);

  void AssignTasks(const dispatch::Worker& worker, const tf::WorkerReport& request,
                   tf::Assignments& reply, Callback<absl::Status> done);
  // Runs `edit` on each dataset that this daemon serves and that has an iteration under way. `done`
  // gets those of `tasks` that this daemon answers for, or nullopt if an edit has failed.
  void EditBusyDatasets(std::vector<int64_t> tasks,
                        const std::function<void(const Dataset&, JobBook&)>& edit,
                        Callback<std::optional<std::vector<int64_t>>> done);
  // Whether the call must go to every shard, because it comes straight from a worker.
  bool broadcasts() const { return routing().router != nullptr && !routing().is_for_peers; }

  Shared& shared_;
  const Host& host_ = shared_.host;
  Workers& workers_ = shared_.workers;
  JobStore& jobs_ = shared_.jobs;
};

}  // namespace tensoryard::tf_data
