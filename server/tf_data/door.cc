#include "server/tf_data/door.h"

#include <utility>

#include "server/tf_data/iterations.h"
#include "tensorflow/data/service.pb.h"
#include "wire/graph_framing.h"
#include "wire/message_weight.h"

namespace tensoryard {

struct TfDataDoor::Shared {
  DatasetEngine& engine;
  const std::string& advertised;
  const int64_t max_message_bytes;
  const Folders folders;
  Iterations iterations{engine};
};

namespace {

namespace tf = tensorflow::data;

// TensorFlow's client refuses any version other than its own.
constexpr int64_t kProtocolVersion = 9;
constexpr int kShardingOff = 0;
constexpr int kShardingDynamic = 1;
constexpr int kCompressionOff = 1;

using Shared = TfDataDoor::Shared;

// Checks the caller's right to the request's dataset, and returns its hash slot. All of a door's
// callers have equal rights, so later calls that carry a job's or a client's id need no check.
template <auto kId, Right kRight = Right::kRead, typename Request>
absl::StatusOr<int> HashSlotOfDataset(const Access& access, const Request& request) {
  const Handle name = DatasetEngine::NameOf((request.*kId)());
  TY_RETURN_IF_ERROR(access.Check(kRight, name.container));
  return HashSlotOfName(name);
}

template <auto kId, typename Request>
absl::StatusOr<int> HashSlotOfId(const Access&, const Request& request) {
  return Iterations::HashSlotOf((request.*kId)());
}

absl::StatusOr<EntryPtr> FindDataset(const Shared& shared, const std::string& id) {
  return shared.engine.manager().FindEntry(DatasetEngine::NameOf(id));
}

class Dispatcher final : public RoutedService {
 public:
  Dispatcher(const Params& params, const Options& routing, std::shared_ptr<Shared> shared)
      : RoutedService("tensorflow.data", "DispatcherService", params, routing),
        shared_(std::move(shared)) {
    Add("GetVersion", &Dispatcher::GetVersion);
    Add("GetDataServiceConfig", &Dispatcher::GetDataServiceConfig);
    AddRouted("GetOrRegisterDataset", &Dispatcher::GetOrRegisterDataset,
              HashSlotOfDataset<&tf::Registration::id, Right::kWrite>);
    AddRouted("GetDataServiceMetadata", &Dispatcher::GetDataServiceMetadata,
              HashSlotOfDataset<&tf::DatasetId::id>);
    AddRouted("DisableCompressionAtRuntime", &Dispatcher::DisableCompressionAtRuntime,
              HashSlotOfDataset<&tf::DatasetId::id>);
    AddRouted("GetOrCreateJob", &Dispatcher::GetOrCreateJob,
              HashSlotOfDataset<&tf::JobRequest::dataset_id>);
    AddRouted("GetOrCreateIteration", &Dispatcher::GetOrCreateIteration,
              HashSlotOfId<&tf::IterationRequest::job_id>);
    AddRouted("ClientHeartbeat", &Dispatcher::ClientHeartbeat, HashSlotOfId<&tf::ClientId::id>);
    AddRouted("ReleaseIterationClient", &Dispatcher::ReleaseIterationClient,
              HashSlotOfId<&tf::ClientId::id>);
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
                                                .cancellation = cancellation,
                                                .folders = shared_->folders};
    const Allocator allocator = {.budget = &params().budget.For(registration.name.container)};
    TY_ASSIGN_OR_RETURN(registration.graph, TextScalar(request.dataset().graph(), allocator));
    TY_RETURN_IF_ERROR(
        ParseWeighed("metadata", request.metadata(), allocator, registration.metadata).status());
    shared_->engine.Register(std::move(registration), [&](const absl::StatusOr<Handle>& name) {
      if (name.ok()) reply.set_id(request.id().empty() ? DatasetEngine::IdOf(*name) : request.id());
      call.End(name.status());
    });
    return call.Later();
  }

  absl::Status GetDataServiceMetadata(UnaryCall&, const tf::DatasetId& request,
                                      tf::MetadataReply& reply) {
    TY_ASSIGN_OR_RETURN(*reply.mutable_metadata(), MetadataOf(request.id()));
    return absl::OkStatus();
  }

  // Tells the client not to decompress: the daemon drops the compressing map when it compiles a
  // graph.
  absl::Status DisableCompressionAtRuntime(UnaryCall&, const tf::DatasetId& request,
                                           tf::CompressionReply& reply) {
    TY_ASSIGN_OR_RETURN(const std::string bytes, MetadataOf(request.id()));
    graph::Metadata metadata;
    metadata.ParseFromString(bytes);
    metadata.compression() == kCompressionOff ? reply.set_nothing_to_disable(true)
                                              : reply.set_disabled(true);
    return absl::OkStatus();
  }

  absl::Status GetOrCreateJob(UnaryCall&, const tf::JobRequest& request, tf::JobId& reply) {
    // With only one worker, OFF and DYNAMIC sharding behave alike.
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
    TY_ASSIGN_OR_RETURN(const EntryPtr entry, FindDataset(*shared_, request.dataset_id()));
    const auto name = request.has_name() ? std::optional(request.name()) : std::nullopt;
    TY_ASSIGN_OR_RETURN(const int64_t id,
                        shared_->iterations.OpenJob(entry->handle, sharding, name));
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
    // List a second, empty task beside the client's own. Its id is a bare hash slot, which is no
    // client's id.
    const int64_t idle_task = Iterations::HashSlotOf(request.id());
    for (const int64_t id : {request.id(), idle_task}) {
      tf::Heartbeat::Task& task = *reply.add_tasks();
      task.set_id(id);
      task.set_worker_address(shared_->advertised);
      tf::Heartbeat::Server& server = *task.add_servers();
      server.set_protocol("grpc");
      server.set_address(shared_->advertised);
      // A client that has skipped a task with this tag stops right at the last element, instead of
      // up to a second later at its next heartbeat.
      if (id == idle_task) task.add_worker_tags("COLOCATED");
    }
    return absl::OkStatus();
  }

  absl::Status ReleaseIterationClient(UnaryCall&, const tf::ClientId& request, tf::Nothing&) {
    shared_->iterations.Release(request.id());
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> MetadataOf(const std::string& id) const {
    TY_ASSIGN_OR_RETURN(const EntryPtr entry, FindDataset(*shared_, id));
    const auto dataset = std::static_pointer_cast<Dataset>(entry->resource);
    TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, dataset->definition());
    dataset->NoteUse();
    return std::string(definition.metadata.values<absl::string_view>()[0]);
  }

  const std::shared_ptr<Shared> shared_;
};

// Encodes an ElementReply. It may overdraw the budget: the element has already been taken from its
// pass, and would be lost if this failed.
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

class Worker final : public RoutedService {
 public:
  Worker(const Params& params, const Options& routing, std::shared_ptr<Shared> shared)
      : RoutedService("tensorflow.data", "WorkerService", params, routing),
        shared_(std::move(shared)) {
    AddRouted("GetElement", &Worker::GetElement, HashSlotOfId<&tf::ElementRequest::task_id>);
  }

 private:
  // A task's id is its client's id. The empty task of ClientHeartbeat ends at once.
  absl::Status GetElement(UnaryCall& call, const tf::ElementRequest& request,
                          tf::ElementReply& reply) {
    reply.set_is_end(true);
    if (request.task_id() == Iterations::HashSlotOf(request.task_id())) return absl::OkStatus();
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

TfDataDoor::TfDataDoor(DatasetEngine& engine, const std::string& advertised,
                       int64_t max_message_bytes, Folders folders)
    : shared_(new Shared{engine, advertised, max_message_bytes, std::move(folders)}) {}

std::vector<std::unique_ptr<Service>> TfDataDoor::MakeServices(
    const Service::Params& params, const RoutedService::Options& routing) {
  std::vector<std::unique_ptr<Service>> services;
  services.push_back(std::make_unique<Dispatcher>(params, routing, shared_));
  services.push_back(std::make_unique<Worker>(params, routing, shared_));
  return services;
}

}  // namespace tensoryard
