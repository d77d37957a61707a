// The handlers of the RPCs for backups and snapshots. All block until their work is done.
#pragma once

#include "resources/snapshots/snapshots.h"
#include "server/native/resource_admin.h"
#include "server/rpc/calls.h"
#include "tensoryard/v1/backups.pb.h"

namespace tensoryard {

absl::Status ServeBackup(ResourceAdmin& admin, BlockingCall& call,
                         const v1::BackupRequest& request);

// `request` is the call's first message, and is overwritten by each later one.
absl::Status ServeRestore(Snapshots& snapshots, BlockingCall& call, v1::RestoreRequest& request);
absl::Status ServeTakeSnapshot(Snapshots& snapshots, BlockingCall& call,
                               const v1::TakeSnapshotRequest& request);
absl::Status ServeRollback(Snapshots& snapshots, BlockingCall& call,
                           const v1::RollbackRequest& request);
absl::Status ServeDeleteSnapshot(Snapshots& snapshots, BlockingCall& call,
                                 const v1::DeleteSnapshotRequest& request);

}  // namespace tensoryard
