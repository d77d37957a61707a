// The handlers of the Backup and Restore RPCs. Both block until the whole file is transferred.
#pragma once

#include "server/native/resource_admin.h"
#include "server/rpc/calls.h"
#include "tensoryard/v1/backups.pb.h"

namespace tensoryard {

absl::Status ServeBackup(ResourceAdmin& admin, BlockingCall& call,
                         const v1::BackupRequest& request);

// `request` is the call's first message, and is overwritten by each later one.
absl::Status ServeRestore(ResourceAdmin& admin, BlockingCall& call, v1::RestoreRequest& request);

}  // namespace tensoryard
