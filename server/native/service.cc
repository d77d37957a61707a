#include "server/native/service.h"

#include "server/native/listings.h"
#include "server/native/reactors.h"
#include "server/native/status_conversion.h"
#include "spdlog/spdlog.h"
#include "tensor/version.h"
#include "tensoryard/v1/service.grpc.pb.h"

namespace tensoryard {
namespace {

using Api = v1::Tensoryard;
using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;

// The two Execute calls take raw bytes, so that tensors bypass protobuf's copies.
using Base = Api::WithRawCallbackMethod_Execute<
    Api::WithRawCallbackMethod_ExecuteStream<Api::WithCallbackMethod_OpenScope<
        Api::WithCallbackMethod_ListOps<Api::WithCallbackMethod_GetServerInfo<
            Api::WithCallbackMethod_ListContainers<Api::WithCallbackMethod_ListResources<
                Api::WithCallbackMethod_DescribeResource<Api::WithCallbackMethod_DeleteResource<
                    Api::WithCallbackMethod_ResetContainer<Api::Service>>>>>>>>>>;

Reactor* Answer(Context* context, const absl::Status& status) {
  Reactor* reactor = context->DefaultReactor();
  reactor->Finish(ToGrpc(status));
  return reactor;
}

class NativeService final : public Base {
 public:
  explicit NativeService(Backend backend) : backend_(backend), manager_(backend.manager) {}

 private:
  Reactor* Execute(Context* context, const grpc::ByteBuffer* request,
                   grpc::ByteBuffer* response) override {
    return StartExecute(backend_, *context, *request, *response);
  }

  grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* ExecuteStream(
      Context* context) override {
    return StartExecuteStream(backend_, *context);
  }

  grpc::ServerWriteReactor<v1::OpenScopeResponse>* OpenScope(Context*,
                                                             const v1::OpenScopeRequest*) override {
    return StartScope(manager_);
  }

  Reactor* ListOps(Context* context, const v1::ListOpsRequest*,
                   v1::ListOpsResponse* response) override {
    tensoryard::ListOps(*response);
    return Answer(context, absl::OkStatus());
  }

  Reactor* GetServerInfo(Context* context, const v1::GetServerInfoRequest*,
                         v1::GetServerInfoResponse* response) override {
    response->set_version(kVersion);
    response->set_max_message_bytes(backend_.max_message_bytes);
    response->set_memory_limit_bytes(manager_.budget().limit());
    response->set_memory_used_bytes(manager_.budget().used());
    return Answer(context, absl::OkStatus());
  }

  Reactor* ListContainers(Context* context, const v1::ListContainersRequest* request,
                          v1::ListContainersResponse* response) override {
    return AnswerOnPool(
        context, [=, this] { return tensoryard::ListContainers(manager_, *request, *response); });
  }

  Reactor* ListResources(Context* context, const v1::ListResourcesRequest* request,
                         v1::ListResourcesResponse* response) override {
    return AnswerOnPool(context, [=, this] {
      return tensoryard::ListResources(manager_, *request, backend_.max_message_bytes, *response);
    });
  }

  Reactor* DescribeResource(Context* context, const v1::DescribeResourceRequest* request,
                            v1::DescribeResourceResponse* response) override {
    return AnswerOnPool(
        context, [=, this] { return tensoryard::DescribeResource(manager_, *request, *response); });
  }

  Reactor* DeleteResource(Context* context, const v1::DeleteResourceRequest* request,
                          v1::DeleteResourceResponse* response) override {
    Reactor* reactor = context->DefaultReactor();
    const Handle handle = FromProto(request->resource());
    manager_.Delete(handle, {}, [=](const absl::StatusOr<int64_t>& deleted) {
      if (deleted.ok()) spdlog::info("deleted {}", handle.ToString());
      response->set_deleted(deleted.ok());
      const bool excused = request->allow_missing() && absl::IsNotFound(deleted.status());
      reactor->Finish(excused ? grpc::Status::OK : ToGrpc(deleted.status()));
    });
    return reactor;
  }

  Reactor* ResetContainer(Context* context, const v1::ResetContainerRequest* request,
                          v1::ResetContainerResponse* response) override {
    Reactor* reactor = context->DefaultReactor();
    manager_.ResetContainer(request->container(), {}, [=](const absl::StatusOr<int64_t>& deleted) {
      if (deleted.ok()) {
        spdlog::info("reset container {}: {} resources", Quote(request->container()), *deleted);
      }
      response->set_deleted_count(deleted.value_or(0));
      reactor->Finish(ToGrpc(deleted.status()));
    });
    return reactor;
  }

  // For work that takes resources' locks, which a large write may be holding.
  Reactor* AnswerOnPool(Context* context, std::function<absl::Status()> work) {
    Reactor* reactor = context->DefaultReactor();
    manager_.pool().Schedule(
        [reactor, work = std::move(work)] { reactor->Finish(ToGrpc(work())); });
    return reactor;
  }

  const Backend backend_;
  ResourceManager& manager_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeNativeService(ResourceManager& manager,
                                                 int64_t max_message_bytes) {
  return std::make_unique<NativeService>(Backend{manager, max_message_bytes});
}

}  // namespace tensoryard
