#include "server/tf_data/door.h"

#include <utility>

#include "absl/functional/function_ref.h"
#include "server/access/gate.h"
#include "server/native/status_conversion.h"
#include "server/tf_data/iterations.h"
#include "tensor/framing.h"
#include "tensor/weigh.h"
#include "tensorflow/data/service.grpc.pb.h"

namespace tensoryard {
namespace {

namespace tf = tensorflow::data;
using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;

// TensorFlow's client insists on the very version that it has.
constexpr int64_t kProtocolVersion = 9;
constexpr int kShardingOff = 0;
constexpr int kShardingDynamic = 1;
constexpr int kCompressionOff = 1;
// No client has this id.
constexpr int64_t kIdleTask = 0;

struct Shared {
  DatasetEngine& engine;
  const Gate& gate;
  const std::string& advertised;
  const int64_t max_message_bytes;
  Iterations iterations{engine};
};

// A call that may have to wait, and can be cancelled meanwhile. Thread-safe.
class Call {
 public:
  const std::shared_ptr<Cancellation> cancellation = std::make_shared<Cancellation>();

  void End(const absl::Status& status) {
    status_ = status;
    if (!Arrive()) return;
    waiting_->Finish(ToGrpc(status_));
    delete this;
  }

  // For the handler to return. One that has ended by now gets the default reactor, for which gRPC
  // wakes no other thread.
  Reactor* TakeReactor(Context& context) {
    Reactor* reactor = nullptr;
    if (parties_ == 1) {
      reactor = context.DefaultReactor();
    } else {
      reactor = waiting_ = new Waiting(cancellation);
      if (!Arrive()) return reactor;
    }
    reactor->Finish(ToGrpc(status_));
    delete this;
    return reactor;
  }

 private:
  class Waiting final : public Reactor {
   public:
    explicit Waiting(std::shared_ptr<Cancellation> cancellation)
        : cancellation_(std::move(cancellation)) {}

   private:
    void OnCancel() override { cancellation_->Cancel(); }
    void OnDone() override { delete this; }

    const std::shared_ptr<Cancellation> cancellation_;
  };

  // End and TakeReactor race. Whichever comes second finishes the call, and deletes this.
  bool Arrive() { return parties_.fetch_sub(1) == 1; }

  std::atomic<int> parties_ = 2;
  absl::Status status_;
  Reactor* waiting_ = nullptr;
};

// `start` returns an error, or sees to it that the call is ended.
Reactor* Serve(const Shared& shared, Context* context, absl::string_view method,
               absl::FunctionRef<absl::Status(const Access&, Call&)> start) {
  auto* call = new Call;
  const absl::StatusOr<AccessPtr> access = shared.gate.Admit(*context, method);
  const absl::Status status = access.ok() ? start(**access, *call) : access.status();
  if (!status.ok()) call->End(status);
  return call->TakeReactor(*context);
}

Reactor* Answer(const Shared& shared, Context* context, absl::string_view method,
                absl::FunctionRef<absl::Status(const Access&)> work) {
  return Serve(shared, context, method, [&](const Access& access, Call& call) {
    call.End(work(access));
    return absl::OkStatus();
  });
}

absl::Status Succeed(const Access&) { return absl::OkStatus(); }

// All of a door's callers have the same rights, so the ids of jobs and clients that follow from
// this need no further check.
absl::StatusOr<EntryPtr> FindDataset(const Shared& shared, const Access& access,
                                     const std::string& id) {
  const Handle name = DatasetEngine::NameOf(id);
  TY_RETURN_IF_ERROR(access.Check(Right::kRead, name.container));
  return shared.engine.manager().FindEntry(name);
}

class Dispatcher final : public tf::DispatcherService::CallbackService {
 public:
  explicit Dispatcher(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}

 private:
  Reactor* GetVersion(Context* context, const tf::Nothing*, tf::Version* reply) override {
    reply->set_version(kProtocolVersion);
    return Answer(*shared_, context, __func__, Succeed);
  }

  Reactor* GetDataServiceConfig(Context* context, const tf::Nothing*, tf::Nothing*) override {
    return Answer(*shared_, context, __func__, Succeed);
  }

  Reactor* WorkerHeartbeat(Context* context, const tf::Nothing*, tf::Nothing*) override {
    return Answer(*shared_, context, __func__, [](const Access&) {
      return absl::UnimplementedError(
          "tensoryard runs pipelines itself and takes no workers; start none");
    });
  }

  Reactor* GetOrRegisterDataset(Context* context, const tf::Registration* request,
                                tf::DatasetId* reply) override {
    return Serve(*shared_, context, __func__, [&](const Access& access, Call& call) {
      DatasetEngine::Registration registration = {.name = DatasetEngine::NameOf(request->id()),
                                                  .knows_cardinality = true,
                                                  .cancellation = call.cancellation};
      TY_RETURN_IF_ERROR(access.Check(Right::kWrite, registration.name.container));
      const Allocator allocator = {
          .budget = &shared_->engine.manager().budget().For(registration.name.container)};
      TY_ASSIGN_OR_RETURN(registration.graph, TextScalar(request->dataset().graph(), allocator));
      TY_RETURN_IF_ERROR(
          ParseWeighed("metadata", request->metadata(), allocator, registration.metadata).status());
      shared_->engine.Register(
          std::move(registration), [&call, request, reply](const absl::StatusOr<Handle>& name) {
            if (name.ok())
              reply->set_id(request->id().empty() ? DatasetEngine::IdOf(*name) : request->id());
            call.End(name.status());
          });
      return absl::OkStatus();
    });
  }

  Reactor* GetDataServiceMetadata(Context* context, const tf::DatasetId* request,
                                  tf::MetadataReply* reply) override {
    return Answer(*shared_, context, __func__, [&](const Access& access) {
      TY_ASSIGN_OR_RETURN(*reply->mutable_metadata(), MetadataOf(access, request->id()));
      return absl::OkStatus();
    });
  }

  // The map that compresses was left out when the graph was compiled.
  Reactor* DisableCompressionAtRuntime(Context* context, const tf::DatasetId* request,
                                       tf::CompressionReply* reply) override {
    return Answer(*shared_, context, __func__, [&](const Access& access) {
      TY_ASSIGN_OR_RETURN(const std::string bytes, MetadataOf(access, request->id()));
      graph::Metadata metadata;
      metadata.ParseFromString(bytes);
      metadata.compression() == kCompressionOff ? reply->set_nothing_to_disable(true)
                                                : reply->set_disabled(true);
      return absl::OkStatus();
    });
  }

  Reactor* GetOrCreateJob(Context* context, const tf::JobRequest* request,
                          tf::JobId* reply) override {
    return Answer(*shared_, context, __func__, [&](const Access& access) {
      // With one worker, the two modes are the same.
      const int sharding = request->mode().sharding();
      if (sharding != kShardingOff && sharding != kShardingDynamic) {
        return absl::UnimplementedError(
            "tensoryard serves the sharding policies OFF and DYNAMIC, and none that needs a list "
            "of workers");
      }
      if (request->has_num_consumers())
        return absl::UnimplementedError(
            "tensoryard has no coordinated reads; leave num_consumers out");
      if (request->uses_cross_trainer_cache())
        return absl::UnimplementedError("tensoryard has no cross_trainer_cache; leave it out");
      TY_ASSIGN_OR_RETURN(const EntryPtr entry,
                          FindDataset(*shared_, access, request->dataset_id()));
      TY_ASSIGN_OR_RETURN(const int64_t id,
                          shared_->iterations.OpenJob(
                              entry->handle, sharding,
                              request->has_name() ? std::optional(request->name()) : std::nullopt));
      reply->set_id(id);
      return absl::OkStatus();
    });
  }

  Reactor* GetOrCreateIteration(Context* context, const tf::IterationRequest* request,
                                tf::ClientId* reply) override {
    return Answer(*shared_, context, __func__, [&](const Access&) {
      TY_ASSIGN_OR_RETURN(const int64_t id,
                          shared_->iterations.Join(request->job_id(), request->repetition()));
      reply->set_id(id);
      return absl::OkStatus();
    });
  }

  Reactor* ClientHeartbeat(Context* context, const tf::ClientId* request,
                           tf::Heartbeat* reply) override {
    return Answer(*shared_, context, __func__, [&](const Access&) {
      TY_ASSIGN_OR_RETURN(const auto iteration, shared_->iterations.IterationOf(request->id()));
      reply->set_is_finished(iteration->is_finished);
      for (const int64_t id : {request->id(), kIdleTask}) {
        tf::Heartbeat::Task& task = *reply->add_tasks();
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
    });
  }

  Reactor* ReleaseIterationClient(Context* context, const tf::ClientId* request,
                                  tf::Nothing*) override {
    return Answer(*shared_, context, __func__, [&](const Access&) {
      shared_->iterations.Release(request->id());
      return absl::OkStatus();
    });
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

// An ElementReply that shares the memory of the element's numbers.
void EncodeElement(const Element& element, MemoryBudget& budget, grpc::ByteBuffer& reply) {
  constexpr int kComponent = tf::ElementReply::Element::kComponentsFieldNumber;
  constexpr int kContent = graph::Tensor::kContentFieldNumber;
  std::vector<graph::Tensor> heads(element.size());
  std::vector<size_t> lengths;
  size_t total = 0;
  for (size_t i = 0; i < element.size(); ++i) {
    const Tensor& tensor = element[i];
    size_t content = 0;
    if (tensor.dtype() == DType::kString) {
      ToProto(tensor, heads[i]);
    } else {
      heads[i].set_dtype(static_cast<int>(tensor.dtype()));
      ToProto(PartialShape{tensor.shape()}, *heads[i].mutable_shape());
      content = FrameWriter::HeaderBytes(kContent, tensor.data_bytes()) + tensor.data_bytes();
    }
    lengths.push_back(heads[i].ByteSizeLong() + content);
    total += FrameWriter::HeaderBytes(kComponent, lengths[i]) + lengths[i];
  }
  FrameWriter frame;
  frame.AddHeader(tf::ElementReply::kElementFieldNumber, total);
  for (size_t i = 0; i < element.size(); ++i) {
    frame.AddHeader(kComponent, lengths[i]);
    frame.AddMessage(heads[i], &budget);
    if (element[i].dtype() == DType::kString) continue;
    frame.AddHeader(kContent, element[i].data_bytes());
    frame.AddData(element[i]);
  }
  std::move(frame).Finish(reply);
}

void EncodeEnd(grpc::ByteBuffer& reply) {
  tf::ElementReply end;
  end.set_is_end(true);
  EncodeFrame(end, {}, reply);
}

class Worker final
    : public tf::WorkerService::WithRawCallbackMethod_GetElement<tf::WorkerService::Service> {
 public:
  explicit Worker(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}

 private:
  // A client's task has its own id.
  Reactor* GetElement(Context* context, const grpc::ByteBuffer* bytes,
                      grpc::ByteBuffer* reply) override {
    return Serve(*shared_, context, __func__, [&](const Access&, Call& call) {
      tf::ElementRequest request;
      grpc::ByteBuffer unread = *bytes;
      if (!grpc::SerializationTraits<tf::ElementRequest>::Deserialize(&unread, &request).ok())
        return Invalid("the message is not a valid GetElementRequest");
      if (request.task_id() == kIdleTask) {
        EncodeEnd(*reply);
        call.End(absl::OkStatus());
        return absl::OkStatus();
      }
      ResourceManager& manager = shared_->engine.manager();
      TY_ASSIGN_OR_RETURN(const auto iteration, shared_->iterations.IterationOf(request.task_id()));
      TY_ASSIGN_OR_RETURN(const DatasetPtr dataset, manager.Find<Dataset>(iteration->dataset));
      TY_RETURN_IF_ERROR(dataset->definition().status());
      const auto page = std::make_shared<Page>(Page{.max_bytes = shared_->max_message_bytes});
      auto answer = [&call, &manager, reply, page, iteration](const absl::Status& status) {
        if (!status.ok()) return call.End(status);
        if (page->elements.empty()) {
          iteration->is_finished = true;
          EncodeEnd(*reply);
        } else {
          EncodeElement(page->elements.front(), manager.budget(), *reply);
        }
        call.End(status);
      };
      manager.committer().Submit(ReadAt(shared_->engine, *dataset, iteration->cursor, page),
                                 {.cancellation = call.cancellation}, std::move(answer));
      return absl::OkStatus();
    });
  }

  const std::shared_ptr<Shared> shared_;
};

}  // namespace

std::vector<std::unique_ptr<grpc::Service>> MakeTfDataServices(DatasetEngine& engine,
                                                               const Gate& gate,
                                                               const std::string& advertised,
                                                               int64_t max_message_bytes) {
  const std::shared_ptr<Shared> shared(new Shared{engine, gate, advertised, max_message_bytes});
  std::vector<std::unique_ptr<grpc::Service>> services;
  services.push_back(std::make_unique<Dispatcher>(shared));
  services.push_back(std::make_unique<Worker>(shared));
  return services;
}

}  // namespace tensoryard
