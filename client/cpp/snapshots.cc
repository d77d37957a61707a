// The Container's methods for snapshots.
#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "tensor/status.h"
#include "tensoryard/v1/backups.pb.h"

namespace tensoryard::client {
namespace {

SnapshotInfo SnapshotInfoOf(const v1::SnapshotInfo& proto) {
  return {proto.name(), absl::FromUnixMicros(proto.time_micros()), proto.resource_count(),
          proto.file_bytes()};
}

template <typename Request>
Request SnapshotRequest(const std::string& container, const std::string& name) {
  Request request;
  request.set_container(container);
  request.set_name(name);
  return request;
}

}  // namespace

absl::StatusOr<SnapshotInfo> Container::Snapshot(const std::string& name, bool replace,
                                                 const CallOptions& options) const {
  auto request = SnapshotRequest<v1::TakeSnapshotRequest>(name_, name);
  request.set_replace(replace);
  v1::TakeSnapshotResponse response;
  TY_RETURN_IF_ERROR(
      connection_->LongUnary("TakeSnapshot", request, response, options, request.mutable_id()));
  return SnapshotInfoOf(response.info());
}

absl::StatusOr<std::vector<SnapshotInfo>> Container::ListSnapshots(
    const CallOptions& options) const {
  v1::ListSnapshotsRequest request;
  request.set_container(name_);
  v1::ListSnapshotsResponse response;
  TY_RETURN_IF_ERROR(connection_->Unary("ListSnapshots", request, response, options));
  std::vector<SnapshotInfo> infos;
  for (const v1::SnapshotInfo& info : response.snapshots()) infos.push_back(SnapshotInfoOf(info));
  return infos;
}

absl::StatusOr<SnapshotInfo> Container::Rollback(const std::string& name,
                                                 const CallOptions& options) const {
  auto request = SnapshotRequest<v1::RollbackRequest>(name_, name);
  v1::RollbackResponse response;
  TY_RETURN_IF_ERROR(
      connection_->LongUnary("Rollback", request, response, options, request.mutable_id()));
  return SnapshotInfoOf(response.info());
}

absl::Status Container::DeleteSnapshot(const std::string& name, const CallOptions& options) const {
  auto request = SnapshotRequest<v1::DeleteSnapshotRequest>(name_, name);
  v1::DeleteSnapshotResponse response;
  return connection_->Unary("DeleteSnapshot", request, response, options, request.mutable_id());
}

}  // namespace tensoryard::client
