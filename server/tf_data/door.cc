#include "server/tf_data/door.h"

#include <utility>

#include "kernels/dataset/reading.h"
#include "server/tf_data/dispatcher.h"
#include "wire/graph_framing.h"

namespace tensoryard::tf_data {
namespace {

// For RoutedService::AddRouted: checks the caller's right to the request's dataset.
template <auto kId, Right kRight = Right::kRead, typename Request>
absl::StatusOr<int> RouteByDataset(const Access& access, const Request& request) {
  const Handle name = DatasetEngine::NameOf((request.*kId)());
  TY_RETURN_IF_ERROR(access.Check(kRight, name.container));
  return HashSlotOfName(name);
}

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

// The daemon's own worker.
class WorkerService final : public RoutedService {
 public:
  WorkerService(const Params& params, const Options& routing, Shared& shared)
      : RoutedService("tensorflow.data", "WorkerService", params, routing), shared_(shared) {
    AddRouted("GetElement", &WorkerService::GetElement, RouteById<&tf::ElementRequest::task_id>);
  }

 private:
  // The empty task of ClientHeartbeat ends at once.
  absl::Status GetElement(UnaryCall& call, const tf::ElementRequest& request,
                          tf::ElementReply& reply) {
    reply.set_is_end(true);
    if (request.task_id() == HashSlotOfId(request.task_id())) return absl::OkStatus();
    const int64_t client = request.task_id() % kIdCount;
    TY_ASSIGN_OR_RETURN(const auto found, shared_.jobs.Find(client));
    const auto cancellation = std::make_shared<Cancellation>();
    TY_RETURN_IF_ERROR(call.Open(cancellation, /*waits=*/true));
    Dataset& dataset = *found.first;
    const auto finish = [this, &dataset, client](WritePlan& plan) {
      const auto edit = [client](JobBook& book) {
        TY_ASSIGN_OR_RETURN(const auto iteration, book.IterationOf(client));
        return iteration.second ? Forgotten() : book.FinishIteration(iteration.first);
      };
      return shared_.jobs.Plan(dataset, edit, plan);
    };
    const auto page = std::make_shared<Page>(Page{.max_bytes = shared_.host.max_message_bytes});
    ResourceManager& manager = shared_.host.engine.manager();
    auto answer = [&call, &manager, page](const absl::Status& status) {
      if (status.ok() && !page->elements.empty())
        EncodeElement(page->elements.front(), manager.budget(), call.reply_bytes());
      call.End(status);
    };
    const std::string job = JobStore::HiddenJobOf(found.second.client().iteration());
    manager.committer().Submit(ConsumeInJob(shared_.host.engine, dataset, job, page, finish),
                               JobStore::OriginFor(cancellation), std::move(answer));
    return call.Later();
  }

  Shared& shared_;
};

}  // namespace

Dispatcher::Dispatcher(const Params& params, const Options& routing, Shared& shared)
    : RoutedService("tensorflow.data", "DispatcherService", params, routing), shared_(shared) {
  Add("GetVersion", &Dispatcher::GetVersion);
  Add("GetDataServiceConfig", &Dispatcher::GetDataServiceConfig);
  AddRouted("GetOrRegisterDataset", &Dispatcher::GetOrRegisterDataset,
            RouteByDataset<&tf::Registration::id, Right::kWrite>);
  AddRouted("GetDataServiceMetadata", &Dispatcher::GetDataServiceMetadata,
            RouteByDataset<&tf::DatasetId::id>);
  AddRouted("DisableCompressionAtRuntime", &Dispatcher::DisableCompressionAtRuntime,
            RouteByDataset<&tf::DatasetId::id>);
  AddRouted("GetDatasetDef", &Dispatcher::GetDatasetDef, RouteByDataset<&tf::DatasetId::id>);
  AddRouted("GetOrCreateJob", &Dispatcher::GetOrCreateJob,
            RouteByDataset<&tf::JobRequest::dataset_id>);
  AddRouted("GetOrCreateIteration", &Dispatcher::GetOrCreateIteration,
            RouteById<&tf::IterationRequest::job_id>);
  AddRouted("ClientHeartbeat", &Dispatcher::ClientHeartbeat, RouteById<&tf::ClientReport::id>);
  AddRouted("MaybeRemoveTask", &Dispatcher::MaybeRemoveTask,
            RouteById<&tf::RemovalRequest::task_id>);
  AddRouted("ReleaseIterationClient", &Dispatcher::ReleaseIterationClient,
            RouteById<&tf::ClientId::id>);
  Add("WorkerHeartbeat", &Dispatcher::WorkerHeartbeat);
  Add("WorkerUpdate", &Dispatcher::WorkerUpdate);
  AddRouted("GetSplit", &Dispatcher::GetSplit, RouteById<&tf::SplitRequest::iteration_id>);
}

Door::Door(const Host& host) : shared_(new Shared{host}) {}

Door::~Door() = default;

std::vector<std::unique_ptr<Service>> Door::MakeServices(const Service::Params& params,
                                                         const RoutedService::Options& routing) {
  std::vector<std::unique_ptr<Service>> services;
  services.push_back(std::make_unique<Dispatcher>(params, routing, *shared_));
  services.push_back(std::make_unique<WorkerService>(params, routing, *shared_));
  return services;
}

void Door::StartSweeping() { shared_->jobs.StartSweeping(); }

std::vector<std::string> Door::AttachedWorkers() const {
  std::vector<std::string> addresses;
  for (const dispatch::Worker& worker : shared_->workers.Attached())
    addresses.push_back(worker.address());
  return addresses;
}

}  // namespace tensoryard::tf_data
