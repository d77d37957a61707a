#include "server/native/backup_calls.h"

#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "server/native/request_id.h"
#include "wire/conversion.h"

namespace tensoryard {
namespace {

void Log(const char* verb, const BackupInfo& info) {
  LogInfo("%s container %s: %d resources, %s", verb, Quote(info.container), info.resource_count,
          FormatBytes(info.file_bytes));
}

}  // namespace

absl::Status ServeBackup(ResourceAdmin& admin, BlockingCall& call,
                         const v1::BackupRequest& request) {
  TY_RETURN_IF_ERROR(call.access().Check(Right::kRead, request.container()));
  v1::BackupResponse reply;
  const auto emit = [&](std::string bytes) {
    reply.set_data(std::move(bytes));
    return call.Write(reply);
  };
  TY_ASSIGN_OR_RETURN(const BackupInfo info, admin.Backup(request.container(), emit));
  ToProto(info, *reply.mutable_info());
  TY_RETURN_IF_ERROR(emit(""));
  Log("backed up", info);
  return absl::OkStatus();
}

absl::Status ServeRestore(Snapshots& snapshots, BlockingCall& call, v1::RestoreRequest& request) {
  TY_ASSIGN_OR_RETURN(const RequestId id, FromProto(request.id(), call.access()));
  const std::string container = request.container();
  bool is_first = true;
  bool goes_on = true;
  storage::FunctionSource file([&]() -> absl::StatusOr<absl::string_view> {
    if (!std::exchange(is_first, false)) request.clear_data();
    while (request.data().empty() && goes_on) {
      // No timeout: the caller is an administrator, whose file may come from a slow source.
      TY_ASSIGN_OR_RETURN(goes_on, call.Read(request, /*is_timed=*/false));
    }
    return request.data();
  });
  TY_ASSIGN_OR_RETURN(
      const BackupInfo info,
      snapshots.Restore({call.access(), container, id, [&] { return call.CheckWanted(); }}, file));
  Log("restored", info);
  v1::RestoreResponse response;
  ToProto(info, *response.mutable_info());
  return call.Write(response);
}

absl::Status ServeTakeSnapshot(Snapshots& snapshots, BlockingCall& call,
                               const v1::TakeSnapshotRequest& request) {
  TY_RETURN_IF_ERROR(call.access().Check(Right::kWrite, request.container()));
  TY_ASSIGN_OR_RETURN(const RequestId id, FromProto(request.id(), call.access()));
  v1::TakeSnapshotResponse response;
  TY_ASSIGN_OR_RETURN(*response.mutable_info(),
                      snapshots.Take(request, id, [&] { return call.CheckWanted(); }));
  LogInfo("took snapshot %s of container %s: %s", Quote(request.name()), Quote(request.container()),
          FormatBytes(response.info().file_bytes()));
  return call.Write(response);
}

absl::Status ServeRollback(Snapshots& snapshots, BlockingCall& call,
                           const v1::RollbackRequest& request) {
  TY_ASSIGN_OR_RETURN(const RequestId id, FromProto(request.id(), call.access()));
  const RestoreOptions options = {call.access(), request.container(), id,
                                  [&] { return call.CheckWanted(); }};
  v1::RollbackResponse response;
  TY_ASSIGN_OR_RETURN(*response.mutable_info(), snapshots.Rollback(options, request.name()));
  LogInfo("rolled container %s back to snapshot %s", Quote(request.container()),
          Quote(request.name()));
  return call.Write(response);
}

absl::Status ServeDeleteSnapshot(Snapshots& snapshots, BlockingCall& call,
                                 const v1::DeleteSnapshotRequest& request) {
  TY_RETURN_IF_ERROR(call.access().Check(Right::kWrite, request.container()));
  const absl::Status status = snapshots.Delete(request.container(), request.name());
  if (status.ok())
    LogInfo("deleted snapshot %s of container %s", Quote(request.name()),
            Quote(request.container()));
  // An earlier attempt may have deleted it.
  if (!absl::IsNotFound(status) || request.id().retry_age_micros() == 0) TY_RETURN_IF_ERROR(status);
  return call.Write(v1::DeleteSnapshotResponse());
}

}  // namespace tensoryard
