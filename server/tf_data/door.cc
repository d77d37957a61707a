#include "server/tf_data/door.h"

#include <utility>

#include "server/tf_data/iterations.h"
#include "tensor/graph_framing.h"
#include "tensor/weigh.h"
#include "tensorflow/data/service.pb.h"

namespace tensoryard {
namespace {

namespace tf = tensorflow::data;

// TensorFlow's client insists on the very version that it has.
constexpr int64_t kProtocolVersion = 9;
constexpr int kShardingOff = 0;
constexpr int kShardingDynamic = 1;
constexpr int kCompressionOff = 1;
// No client has this id.
constexpr int64_t kIdleTask = 0;

struct Shared {
  DatasetEngine& engine;
  const std::string& advertised;
  const int64_t max_message_bytes;
  Iterations iterations{engine};
};

// All of a door's callers have the same rights, so the ids of jobs and clients that follow from
// this need no further check.
absl::StatusOr<EntryPtr> FindDataset(const Shared& shared, const Access& access,
                                     const std::string& id) {
  const Handle name = DatasetEngine::NameOf(id);
  TY_RETURN_IF_ERROR(access.Check(Right::kRead, name.container));
  return shared.engine.manager().FindEntry(name);
}

class Dispatcher final : public Service {
 public:
  Dispatcher(const Terms& terms, std::shared_ptr<Shared> shared)
      : Service("tensorflow.data.DispatcherService", terms), shared_(std::move(shared)) {
    Add("GetVersion", &Dispatcher::GetVersion);
    Add("GetDataServiceConfig", &Dispatcher::GetDataServiceConfig);
    Add("GetOrRegisterDataset", &Dispatcher::GetOrRegisterDataset);
    Add("GetDataServiceMetadata", &Dispatcher::GetDataServiceMetadata);
    Add("DisableCompressionAtRuntime", &Dispatcher::DisableCompressionAtRuntime);
    Add("GetOrCreateJob", &Dispatcher::GetOrCreateJob);
    Add("GetOrCreateIteration", &Dispatcher::GetOrCreateIteration);
    Add("ClientHeartbeat", &Dispatcher::ClientHeartbeat);
    Add("ReleaseIterationClient", &Dispatcher::ReleaseIterationClient);
    AddRaw("WorkerHeartbeat", [](UnaryCall&) {
      return absl::UnimplementedError(
          "tensoryard runs pipelines itself and takes no workers; start none");
    });
  }

 private:
  absl::Status GetVersion(UnaryCall&, const tf::Nothing&, tf::Version& reply) {
    reply.set_version(kProtocolVersion);
    return absl::OkStatus();
  }

  absl::Status GetDataServiceConfig(UnaryCall&, const tf::Nothing&, tf::Nothing&) {
    return absl::OkStatus();
  }

  absl::Status GetOrRegisterDataset(UnaryCall& call, const tf::Registration& request,
                                    tf::DatasetId& reply) {
    const auto cancellation = std::make_shared<Cancellation>();
    TY_RETURN_IF_ERROR(call.Open(cancellation, /*waits=*/true));
    DatasetEngine::Registration registration = {.name = DatasetEngine::NameOf(request.id()),
                                                .knows_cardinality = true,
                                                .cancellation = cancellation};
    TY_RETURN_IF_ERROR(call.access()->Check(Right::kWrite, registration.name.container));
    const Allocator allocator = {.budget = &terms().budget.For(registration.name.container)};
    TY_ASSIGN_OR_RETURN(registration.graph, TextScalar(request.dataset().graph(), allocator));
    TY_RETURN_IF_ERROR(
        ParseWeighed("metadata", request.metadata(), allocator, registration.metadata).status());
    shared_->engine.Register(std::move(registration), [&](const absl::StatusOr<Handle>& name) {
      if (name.ok()) reply.set_id(request.id().empty() ? DatasetEngine::IdOf(*name) : request.id());
      call.End(name.status());
    });
    return call.Later();
  }

  absl::Status GetDataServiceMetadata(UnaryCall& call, const tf::DatasetId& request,
                                      tf::MetadataReply& reply) {
    TY_ASSIGN_OR_RETURN(*reply.mutable_metadata(), MetadataOf(*call.access(), request.id()));
    return absl::OkStatus();
  }

  // The map that compresses was left out when the graph was compiled.
  absl::Status DisableCompressionAtRuntime(UnaryCall& call, const tf::DatasetId& request,
                                           tf::CompressionReply& reply) {
    TY_ASSIGN_OR_RETURN(const std::string bytes, MetadataOf(*call.access(), request.id()));
    graph::Metadata metadata;
    metadata.ParseFromString(bytes);
    metadata.compression() == kCompressionOff ? reply.set_nothing_to_disable(true)
                                              : reply.set_disabled(true);
    return absl::OkStatus();
  }

  absl::Status GetOrCreateJob(UnaryCall& call, const tf::JobRequest& request, tf::JobId& reply) {
    // With one worker, the two modes are the same.
    const int sharding = request.mode().sharding();
    if (sharding != kShardingOff && sharding != kShardingDynamic) {
      return absl::UnimplementedError(
          "tensoryard serves the sharding policies OFF and DYNAMIC, and none that needs a list "
          "of workers");
    }
    if (request.has_num_consumers())
      return absl::UnimplementedError(
          "tensoryard has no coordinated reads; leave num_consumers out");
    if (request.uses_cross_trainer_cache())
      return absl::UnimplementedError("tensoryard has no cross_trainer_cache; leave it out");
    TY_ASSIGN_OR_RETURN(const EntryPtr entry,
                        FindDataset(*shared_, *call.access(), request.dataset_id()));
    TY_ASSIGN_OR_RETURN(const int64_t id,
                        shared_->iterations.OpenJob(
                            entry->handle, sharding,
                            request.has_name() ? std::optional(request.name()) : std::nullopt));
    reply.set_id(id);
    return absl::OkStatus();
  }

  absl::Status GetOrCreateIteration(UnaryCall&, const tf::IterationRequest& request,
                                    tf::ClientId& reply) {
    TY_ASSIGN_OR_RETURN(const int64_t id,
                        shared_->iterations.Join(request.job_id(), request.repetition()));
    reply.set_id(id);
    return absl::OkStatus();
  }

  absl::Status ClientHeartbeat(UnaryCall&, const tf::ClientId& request, tf::Heartbeat& reply) {
    TY_ASSIGN_OR_RETURN(const auto iteration, shared_->iterations.IterationOf(request.id()));
    reply.set_is_finished(iteration->is_finished);
    for (const int64_t id : {request.id(), kIdleTask}) {
      tf::Heartbeat::Task& task = *reply.add_tasks();
      task.set_id(id);
      task.set_worker_address(shared_->advertised);
      tf::Heartbeat::Server& server = *task.add_servers();
      server.set_protocol("grpc");
      server.set_address(shared_->advertised);
      // A client that has passed over such a task ends at the last element, and not up to a
      // second later at its next heartbeat.
      if (id == kIdleTask) task.add_worker_tags("COLOCATED");
    }
    return absl::OkStatus();
  }

  absl::Status ReleaseIterationClient(UnaryCall&, const tf::ClientId& request, tf::Nothing&) {
    shared_->iterations.Release(request.id());
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> MetadataOf(const Access& access, const std::string& id) const {
    TY_ASSIGN_OR_RETURN(const EntryPtr entry, FindDataset(*shared_, access, id));
    const auto dataset = std::static_pointer_cast<Dataset>(entry->resource);
    TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, dataset->definition());
    dataset->NoteUse();
    return std::string(definition.metadata.values<absl::string_view>()[0]);
  }

  const std::shared_ptr<Shared> shared_;
};

// It has left its run, and so goes out even at the memory limit.
void EncodeElement(const Element& element, MemoryBudget& budget, grpc::ByteBuffer& reply) {
  constexpr int kComponent = tf::ElementReply::Element::kComponentsFieldNumber;
  std::vector<FramedTensor> components;
  size_t total = 0;
  for (const Tensor& tensor : element) {
    components.push_back(FramedTensor::Of(tensor, {.budget = &budget, .overdraw = true}).value());
    total += components.back().BytesAs(kComponent);
  }
  FrameWriter frame;
  frame.AddHeader(tf::ElementReply::kElementFieldNumber, total);
  for (const FramedTensor& component : components) component.AddTo(frame, kComponent);
  std::move(frame).Finish(reply);
}

class Worker final : public Service {
 public:
  Worker(const Terms& terms, std::shared_ptr<Shared> shared)
      : Service("tensorflow.data.WorkerService", terms), shared_(std::move(shared)) {
    Add("GetElement", &Worker::GetElement);
  }

 private:
  // A client's task has its own id.
  absl::Status GetElement(UnaryCall& call, const tf::ElementRequest& request,
                          tf::ElementReply& reply) {
    reply.set_is_end(true);
    if (request.task_id() == kIdleTask) return absl::OkStatus();
    ResourceManager& manager = shared_->engine.manager();
    TY_ASSIGN_OR_RETURN(const auto iteration, shared_->iterations.IterationOf(request.task_id()));
    TY_ASSIGN_OR_RETURN(const DatasetPtr dataset, manager.Find<Dataset>(iteration->dataset));
    TY_RETURN_IF_ERROR(dataset->definition().status());
    const auto cancellation = std::make_shared<Cancellation>();
    TY_RETURN_IF_ERROR(call.Open(cancellation, /*waits=*/true));
    const auto page = std::make_shared<Page>(Page{.max_bytes = shared_->max_message_bytes});
    auto answer = [&call, &manager, page, iteration](const absl::Status& status) {
      if (!status.ok()) return call.End(status);
      if (page->elements.empty()) {
        iteration->is_finished = true;
      } else {
        EncodeElement(page->elements.front(), manager.budget(), call.reply_bytes());
      }
      call.End(status);
    };
    manager.committer().Submit(ReadAt(shared_->engine, *dataset, iteration->cursor, page),
                               {.cancellation = cancellation}, std::move(answer));
    return call.Later();
  }

  const std::shared_ptr<Shared> shared_;
};

}  // namespace

std::vector<std::unique_ptr<Service>> MakeTfDataServices(DatasetEngine& engine,
                                                         const Service::Terms& terms,
                                                         const std::string& advertised,
                                                         int64_t max_message_bytes) {
  const std::shared_ptr<Shared> shared(new Shared{engine, advertised, max_message_bytes});
  std::vector<std::unique_ptr<Service>> services;
  services.push_back(std::make_unique<Dispatcher>(terms, shared));
  services.push_back(std::make_unique<Worker>(terms, shared));
  return services;
}

}  // namespace tensoryard
