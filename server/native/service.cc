#include "server/native/service.h"

#include "base/log.h"
#include "base/version.h"
#include "resources/durability/store.h"
#include "resources/names.h"
#include "server/monitor/failure_log.h"
#include "server/native/backup_calls.h"
#include "server/native/execute_calls.h"
#include "server/native/listings.h"
#include "server/native/request_id.h"
#include "server/rpc/status_conversion.h"
#include "tensoryard/v1/service.pb.h"
#include "wire/conversion.h"

namespace tensoryard {
namespace {

class NativeService final : public Service {
 public:
  NativeService(Store& store, ResourceAdmin& admin, Snapshots& snapshots, const Backend& backend)
      : Service("tensoryard.v1.Tensoryard",
                {&backend.gate, backend.calls, backend.manager.budget()}),
        store_(store),
        admin_(admin),
        snapshots_(snapshots),
        manager_(backend.manager),
        backend_(backend) {
    AddRaw("Execute", std::bind_front(ServeExecute, std::cref(backend_)));
    AddStream("ExecuteStream", [this](auto& context, const AccessPtr&) {
      return StartExecuteStream(backend_, context);
    });
    AddStream("OpenScope",
              [this](auto& context, const AccessPtr&) { return StartScope(backend_, context); });
    Add("ListOps", &NativeService::ListOps);
    Add("GetServerInfo", &NativeService::GetServerInfo, /*even_in_recovery=*/true);
    Add("ListContainers", &NativeService::ListContainers);
    Add("ListResources", &NativeService::ListResources);
    Add("DescribeResource", &NativeService::DescribeResource);
    Add("DescribeContainer", &NativeService::DescribeContainer);
    Add("DeleteResource", &NativeService::DeleteResource);
    Add("ResetContainer", &NativeService::ResetContainer);
    AddBlocking("ConfigureContainer", &NativeService::ConfigureContainer);
    AddBlocking("Backup", &NativeService::Backup);
    AddBlocking("Restore", &NativeService::Restore);
    AddBlocking("TakeSnapshot", &NativeService::TakeSnapshot);
    Add("ListSnapshots", &NativeService::ListSnapshots);
    AddBlocking("Rollback", &NativeService::Rollback);
    AddBlocking("DeleteSnapshot", &NativeService::DeleteSnapshot);
    AddBlocking("Checkpoint", &NativeService::Checkpoint);
    Add("DescribeCluster", &NativeService::DescribeCluster);
    AddBlocking("Rebalance", &NativeService::Rebalance);
    AddBlocking("Promote", &NativeService::Promote);
  }

 private:
  absl::Status ListOps(UnaryCall&, const v1::ListOpsRequest&, v1::ListOpsResponse& response) {
    tensoryard::ListOps(response);
    return absl::OkStatus();
  }

  absl::Status GetServerInfo(UnaryCall& call, const v1::GetServerInfoRequest&,
                             v1::GetServerInfoResponse& response) {
    response.set_version(kVersion);
    response.set_max_message_bytes(backend_.max_message_bytes);
    response.set_memory_limit_bytes(manager_.budget().limit());
    response.set_memory_used_bytes(manager_.budget().used());
    response.set_recovering(backend_.gate.phase() == Phase::kRecovering);
    response.set_cluster(admin_.cluster_name());
    if (response.recovering()) return absl::OkStatus();
    manager_.pool().Schedule([&] {
      const Store::Health health = store_.health();
      response.set_default_durability(ToProto(manager_.catalog().default_durability()));
      response.set_disk_used_bytes(health.disk_used_bytes);
      response.set_disk_problem(WireMessage(health.disk_problem));
      response.set_sync_count(health.sync_count);
      response.set_checkpoint_count(health.checkpoint_count);
      call.End(absl::OkStatus());
    });
    return call.Later();
  }

  absl::Status ListContainers(UnaryCall& call, const v1::ListContainersRequest& request,
                              v1::ListContainersResponse& response) {
    return RunLater(call, [&] {
      return tensoryard::ListContainers(admin_, *call.access(), request, response);
    });
  }

  absl::Status ListResources(UnaryCall& call, const v1::ListResourcesRequest& request,
                             v1::ListResourcesResponse& response) {
    return RunLater(call, [&] {
      return tensoryard::ListResources(admin_, *call.access(), request, backend_.max_message_bytes,
                                       response);
    });
  }

  absl::Status DescribeResource(UnaryCall& call, const v1::DescribeResourceRequest& request,
                                v1::DescribeResourceResponse& response) {
    return RunLater(call, [&] {
      return WithSubject(tensoryard::DescribeResource(admin_, *call.access(), request, response),
                         {request.resource().container(), request.resource().name()});
    });
  }

  absl::Status DescribeContainer(UnaryCall& call, const v1::DescribeContainerRequest& request,
                                 v1::DescribeContainerResponse& response) {
    TY_RETURN_IF_ERROR(CheckContainerName(request.container()));
    TY_RETURN_IF_ERROR(call.access()->Check(Right::kRead, request.container()));
    return RunLater(call, [&] {
      TY_ASSIGN_OR_RETURN(const ContainerInfo info, admin_.DescribeContainer(request.container()));
      ToProto(info, *response.mutable_info());
      return absl::OkStatus();
    });
  }

  absl::Status DeleteResource(UnaryCall& call, const v1::DeleteResourceRequest& request,
                              v1::DeleteResourceResponse& response) {
    const Handle handle = FromProto(request.resource());
    TY_RETURN_IF_ERROR(call.access()->Check(Right::kWrite, handle.container));
    TY_ASSIGN_OR_RETURN(const RequestId id, FromProto(request.id(), *call.access()));
    admin_.Delete(
        handle, id, DeadlineOf(call), [&, handle](const absl::StatusOr<int64_t>& deleted) {
          if (deleted.ok()) LogInfo("deleted %s", handle.ToString());
          response.set_deleted(deleted.ok());
          const bool excused = request.allow_missing() && absl::IsNotFound(deleted.status());
          call.End(excused ? absl::OkStatus() : deleted.status());
        });
    return call.Later();
  }

  absl::Status ResetContainer(UnaryCall& call, const v1::ResetContainerRequest& request,
                              v1::ResetContainerResponse& response) {
    TY_RETURN_IF_ERROR(call.access()->Check(Right::kAdmin, request.container()));
    TY_ASSIGN_OR_RETURN(const RequestId id, FromProto(request.id(), *call.access()));
    const auto finish = [&](const absl::StatusOr<int64_t>& deleted) {
      if (deleted.ok())
        LogInfo("reset container %s: %d resources deleted", Quote(request.container()), *deleted);
      response.set_deleted_count(deleted.value_or(0));
      call.End(deleted.status());
    };
    admin_.ResetContainer(request.container(), id, DeadlineOf(call), finish);
    return call.Later();
  }

  absl::Status ConfigureContainer(BlockingCall& call, v1::ConfigureContainerRequest& request) {
    const std::string& container = request.container();
    TY_RETURN_IF_ERROR(CheckContainerName(container));
    TY_RETURN_IF_ERROR(call.access().Check(Right::kAdmin, container));
    if (request.has_durability()) {
      TY_ASSIGN_OR_RETURN(const auto durability, FromProto(request.durability()));
      TY_RETURN_IF_ERROR(admin_.SetDurability(container, durability));
      LogInfo("set the durability of container %s to %s", Quote(container),
              durability ? DurabilityName(*durability) : "the default");
    }
    v1::ConfigureContainerResponse response;
    TY_ASSIGN_OR_RETURN(const ContainerInfo info, admin_.DescribeContainer(container));
    ToProto(info, *response.mutable_info());
    return call.Write(response);
  }

  absl::Status Backup(BlockingCall& call, v1::BackupRequest& request) {
    return ServeBackup(admin_, call, request);
  }

  absl::Status Restore(BlockingCall& call, v1::RestoreRequest& first) {
    return ServeRestore(snapshots_, call, first);
  }

  absl::Status TakeSnapshot(BlockingCall& call, v1::TakeSnapshotRequest& request) {
    return ServeTakeSnapshot(snapshots_, call, request);
  }

  absl::Status ListSnapshots(UnaryCall& call, const v1::ListSnapshotsRequest& request,
                             v1::ListSnapshotsResponse& response) {
    TY_RETURN_IF_ERROR(call.access()->Check(Right::kRead, request.container()));
    return RunLater(call, [&] {
      TY_ASSIGN_OR_RETURN(const auto infos, snapshots_.List(request.container()));
      response.mutable_snapshots()->Assign(infos.begin(), infos.end());
      return absl::OkStatus();
    });
  }

  absl::Status Rollback(BlockingCall& call, v1::RollbackRequest& request) {
    return ServeRollback(snapshots_, call, request);
  }

  absl::Status DeleteSnapshot(BlockingCall& call, v1::DeleteSnapshotRequest& request) {
    return ServeDeleteSnapshot(snapshots_, call, request);
  }

  absl::Status Checkpoint(BlockingCall& call, v1::CheckpointRequest&) {
    TY_RETURN_IF_ERROR(call.access().Check(Right::kAdmin, "*"));
    store_.manager().Flush();
    TY_RETURN_IF_ERROR(store_.Checkpoint());
    return call.Write(v1::CheckpointResponse());
  }

  absl::Status DescribeCluster(UnaryCall&, const v1::DescribeClusterRequest&,
                               v1::DescribeClusterResponse& response) {
    TY_ASSIGN_OR_RETURN(*response.mutable_info(), admin_.DescribeCluster());
    return absl::OkStatus();
  }

  absl::Status Rebalance(BlockingCall& call, v1::RebalanceRequest& request) {
    TY_RETURN_IF_ERROR(call.access().Check(Right::kAdmin, "*"));
    TY_RETURN_IF_ERROR(admin_.Rebalance(request));
    v1::RebalanceResponse response;
    TY_ASSIGN_OR_RETURN(*response.mutable_info(), admin_.DescribeCluster());
    return call.Write(response);
  }

  absl::Status Promote(BlockingCall& call, v1::PromoteRequest& request) {
    TY_RETURN_IF_ERROR(call.access().Check(Right::kAdmin, "*"));
    TY_RETURN_IF_ERROR(admin_.Promote(request));
    return call.Write(v1::PromoteResponse());
  }

  static Instant DeadlineOf(const UnaryCall& call) {
    const auto left = call.deadline() - std::chrono::system_clock::now();
    return left > std::chrono::years(10) ? kNever : Now() + left;
  }

  absl::Status RunLater(UnaryCall& call, std::function<absl::Status()> work) {
    admin_.Run(std::move(work), std::bind_front(&UnaryCall::End, &call));
    return call.Later();
  }

  Store& store_;
  ResourceAdmin& admin_;
  Snapshots& snapshots_;
  ResourceManager& manager_;
  const Backend backend_;
};

}  // namespace

std::unique_ptr<Service> MakeNativeService(Store& store, ResourceAdmin& admin, Snapshots& snapshots,
                                           const Backend& backend) {
  return std::make_unique<NativeService>(store, admin, snapshots, backend);
}

}  // namespace tensoryard
