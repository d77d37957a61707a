#include "server/native/service.h"

#include "absl/cleanup/cleanup.h"
#include "resources/durability/store.h"
#include "resources/names.h"
#include "server/native/backup_calls.h"
#include "server/native/listings.h"
#include "server/native/reactors.h"
#include "server/native/request_id.h"
#include "server/native/status_conversion.h"
#include "spdlog/spdlog.h"
#include "tensor/version.h"
#include "tensoryard/v1/service.grpc.pb.h"

namespace tensoryard {
namespace {

using Api = v1::Tensoryard;
using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;

// The two Execute calls take raw bytes, so that tensors bypass protobuf's copies. The calls that
// are not listed wait for the disk, each on a thread of its own.
using Base = Api::WithRawCallbackMethod_Execute<Api::WithRawCallbackMethod_ExecuteStream<
    Api::WithCallbackMethod_OpenScope<Api::WithCallbackMethod_ListOps<
        Api::WithCallbackMethod_GetServerInfo<Api::WithCallbackMethod_ListContainers<
            Api::WithCallbackMethod_ListResources<Api::WithCallbackMethod_DescribeResource<
                Api::WithCallbackMethod_DeleteResource<Api::WithCallbackMethod_ResetContainer<
                    Api::WithCallbackMethod_DescribeContainer<Api::Service>>>>>>>>>>>;

constexpr int kMaxBlockingCalls = 64;

Reactor* Answer(Context* context, const absl::Status& status) {
  Reactor* reactor = context->DefaultReactor();
  reactor->Finish(ToGrpc(status));
  return reactor;
}

// A streaming call that ends at once.
template <typename StreamReactor>
class Refusal final : public StreamReactor {
 public:
  explicit Refusal(const absl::Status& status) { this->Finish(ToGrpc(status)); }
  void OnDone() override { delete this; }
};

class NativeService final : public Base {
 public:
  NativeService(Store& store, const Backend& backend)
      : store_(store), manager_(backend.manager), backend_(backend) {}

 private:
  using ByteStream = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;
  using ScopeStream = grpc::ServerWriteReactor<v1::OpenScopeResponse>;
  using Deletion = std::function<void(Origin, ResourceManager::DeleteCallback)>;

  Reactor* Execute(Context* context, const grpc::ByteBuffer* request,
                   grpc::ByteBuffer* response) override {
    absl::StatusOr<AccessPtr> access = backend_.gate.Admit(*context, __func__);
    if (!access.ok()) return Answer(context, access.status());
    return StartExecute(backend_, *std::move(access), *context, *request, *response);
  }

  ByteStream* ExecuteStream(Context* context) override {
    const absl::Status admitted = backend_.gate.Admit(*context, __func__).status();
    return admitted.ok() ? StartExecuteStream(backend_, *context)
                         : new Refusal<ByteStream>(admitted);
  }

  ScopeStream* OpenScope(Context* context, const v1::OpenScopeRequest*) override {
    const absl::Status admitted = backend_.gate.Admit(*context, __func__).status();
    return admitted.ok() ? StartScope(backend_, *context) : new Refusal<ScopeStream>(admitted);
  }

  Reactor* ListOps(Context* context, const v1::ListOpsRequest*,
                   v1::ListOpsResponse* response) override {
    const absl::Status admitted = backend_.gate.Admit(*context, __func__).status();
    if (admitted.ok()) tensoryard::ListOps(*response);
    return Answer(context, admitted);
  }

  Reactor* GetServerInfo(Context* context, const v1::GetServerInfoRequest*,
                         v1::GetServerInfoResponse* response) override {
    const auto access = backend_.gate.Admit(*context, __func__, /*even_in_recovery=*/true);
    if (!access.ok()) return Answer(context, access.status());
    response->set_version(kVersion);
    response->set_max_message_bytes(backend_.max_message_bytes);
    response->set_memory_limit_bytes(manager_.budget().limit());
    response->set_memory_used_bytes(manager_.budget().used());
    response->set_recovering(backend_.gate.phase() == Phase::kRecovering);
    if (response->recovering()) return Answer(context, absl::OkStatus());
    return OnPool(context, [=, this] {
      const Store::Health health = store_.health();
      response->set_default_durability(ToProto(manager_.catalog().default_durability()));
      response->set_disk_used_bytes(health.disk_used_bytes);
      response->set_disk_problem(WireMessage(health.disk_problem));
      response->set_sync_count(health.sync_count);
      response->set_checkpoint_count(health.checkpoint_count);
      return absl::OkStatus();
    });
  }

  Reactor* ListContainers(Context* context, const v1::ListContainersRequest* request,
                          v1::ListContainersResponse* response) override {
    return AnswerOnPool(context, __func__, [=, this](const Access& access) {
      return tensoryard::ListContainers(manager_, access, *request, *response);
    });
  }

  Reactor* ListResources(Context* context, const v1::ListResourcesRequest* request,
                         v1::ListResourcesResponse* response) override {
    return AnswerOnPool(context, __func__, [=, this](const Access& access) {
      return tensoryard::ListResources(manager_, access, *request, backend_.max_message_bytes,
                                       *response);
    });
  }

  Reactor* DescribeResource(Context* context, const v1::DescribeResourceRequest* request,
                            v1::DescribeResourceResponse* response) override {
    return AnswerOnPool(context, __func__, [=, this](const Access& access) {
      return tensoryard::DescribeResource(manager_, access, *request, *response);
    });
  }

  Reactor* DescribeContainer(Context* context, const v1::DescribeContainerRequest* request,
                             v1::DescribeContainerResponse* response) override {
    return AnswerOnPool(context, __func__, [=, this](const Access& access) {
      TY_RETURN_IF_ERROR(CheckContainerName(request->container()));
      TY_RETURN_IF_ERROR(access.Check(Right::kRead, request->container()));
      ToProto(manager_.DescribeContainer(request->container()), *response->mutable_info());
      return absl::OkStatus();
    });
  }

  Reactor* DeleteResource(Context* context, const v1::DeleteResourceRequest* request,
                          v1::DeleteResourceResponse* response) override {
    const Handle handle = FromProto(request->resource());
    return DeleteOnce(
        context, __func__, Right::kWrite, handle.container, request->id(),
        [=, this](Origin origin, ResourceManager::DeleteCallback done) {
          manager_.Delete(handle, std::move(origin), std::move(done));
        },
        [=](const absl::StatusOr<int64_t>& deleted) {
          if (deleted.ok()) spdlog::info("deleted {}", handle.ToString());
          response->set_deleted(deleted.ok());
          const bool excused = request->allow_missing() && absl::IsNotFound(deleted.status());
          return excused ? absl::OkStatus() : deleted.status();
        });
  }

  Reactor* ResetContainer(Context* context, const v1::ResetContainerRequest* request,
                          v1::ResetContainerResponse* response) override {
    return DeleteOnce(
        context, __func__, Right::kAdmin, request->container(), request->id(),
        [=, this](Origin origin, ResourceManager::DeleteCallback done) {
          manager_.ResetContainer(request->container(), std::move(origin), std::move(done));
        },
        [=](const absl::StatusOr<int64_t>& deleted) {
          if (deleted.ok()) {
            spdlog::info("reset container {}: {} resources", Quote(request->container()), *deleted);
          }
          response->set_deleted_count(deleted.value_or(0));
          return deleted.status();
        });
  }

  grpc::Status ConfigureContainer(grpc::ServerContext* context,
                                  const v1::ConfigureContainerRequest* request,
                                  v1::ConfigureContainerResponse* response) override {
    return Block(*context, __func__, [&](const Access& access) {
      const std::string& container = request->container();
      TY_RETURN_IF_ERROR(CheckContainerName(container));
      TY_RETURN_IF_ERROR(access.Check(Right::kAdmin, container));
      if (request->has_durability()) {
        TY_ASSIGN_OR_RETURN(const auto durability, FromProto(request->durability()));
        TY_RETURN_IF_ERROR(store_.SetDurability(container, durability));
      }
      ToProto(manager_.DescribeContainer(container), *response->mutable_info());
      return absl::OkStatus();
    });
  }

  grpc::Status Backup(grpc::ServerContext* context, const v1::BackupRequest* request,
                      grpc::ServerWriter<v1::BackupResponse>* replies) override {
    return Block(*context, __func__, [&](const Access& access) {
      return ServeBackup(store_, backend_.calls, access, *context, *request, *replies);
    });
  }

  grpc::Status Restore(grpc::ServerContext* context,
                       grpc::ServerReader<v1::RestoreRequest>* requests,
                       v1::RestoreResponse* response) override {
    return Block(*context, __func__, [&](const Access& access) {
      return ServeRestore(store_, backend_.calls, access, *context, *requests, *response);
    });
  }

  grpc::Status Checkpoint(grpc::ServerContext* context, const v1::CheckpointRequest*,
                          v1::CheckpointResponse*) override {
    return Block(*context, __func__, [&](const Access& access) {
      TY_RETURN_IF_ERROR(access.Check(Right::kAdmin, "*"));
      return store_.Checkpoint();
    });
  }

  // For work that takes resources' locks, which a large write may be holding.
  Reactor* AnswerOnPool(Context* context, absl::string_view method,
                        std::function<absl::Status(const Access&)> work) {
    const absl::StatusOr<AccessPtr> access = backend_.gate.Admit(*context, method);
    if (!access.ok()) return Answer(context, access.status());
    return OnPool(context, [access = *access, work = std::move(work)] { return work(*access); });
  }

  Reactor* OnPool(Context* context, std::function<absl::Status()> work) {
    Reactor* reactor = context->DefaultReactor();
    manager_.pool().Schedule(
        [reactor, work = std::move(work)] { reactor->Finish(ToGrpc(work())); });
    return reactor;
  }

  // Gives `answer` the count of this attempt's deletion, or of an earlier attempt's.
  Reactor* DeleteOnce(Context* context, absl::string_view method, Right right,
                      const std::string& container, const v1::RequestId& proto,
                      const Deletion& deletion,
                      const std::function<absl::Status(const absl::StatusOr<int64_t>&)>& answer) {
    const absl::StatusOr<RequestId> id = [&]() -> absl::StatusOr<RequestId> {
      TY_ASSIGN_OR_RETURN(const AccessPtr access, backend_.gate.Admit(*context, method));
      TY_RETURN_IF_ERROR(access->Check(right, container));
      return FromProto(proto, *access);
    }();
    if (!id.ok()) return Answer(context, id.status());
    Reactor* reactor = context->DefaultReactor();
    manager_.ledger().Begin(*id, [=, this](const absl::StatusOr<Receipt>& earlier) {
      if (!earlier.ok()) return reactor->Finish(ToGrpc(earlier.status()));
      const auto finish = [=, this](const absl::StatusOr<int64_t>& deleted) {
        manager_.ledger().End(*id);
        reactor->Finish(ToGrpc(answer(deleted)));
      };
      if (earlier->ops_done == 0) return deletion({.receipt = {*id, 1}}, finish);
      finish(ResourceManager::DeletedCount(*earlier));
    });
    return reactor;
  }

  grpc::Status Block(const grpc::ServerContext& context, absl::string_view method,
                     const std::function<absl::Status(const Access&)>& work) {
    const absl::StatusOr<AccessPtr> access = backend_.gate.Admit(context, method);
    if (!access.ok()) return ToGrpc(access.status());
    const absl::Cleanup leave = [this] { --blocking_calls_; };
    if (++blocking_calls_ <= kMaxBlockingCalls) return ToGrpc(work(**access));
    return ToGrpc(Error(absl::StatusCode::kResourceExhausted,
                        "%d backups, restores, checkpoints and changes of settings are under way, "
                        "which is the limit; try again later",
                        kMaxBlockingCalls));
  }

  Store& store_;
  ResourceManager& manager_;
  const Backend backend_;
  std::atomic<int> blocking_calls_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeNativeService(Store& store, const Backend& backend) {
  return std::make_unique<NativeService>(store, backend);
}

}  // namespace tensoryard
