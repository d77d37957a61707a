// The Backup and Restore calls.
#pragma once

#include "server/native/resource_admin.h"
#include "server/rpc/calls.h"
#include "tensoryard/v1/backups.pb.h"

namespace tensoryard {

absl::Status ServeBackup(ResourceAdmin& admin, BlockingCall& call,
                         const v1::BackupRequest& request);

// It reads the later messages into `request` too.
absl::Status ServeRestore(ResourceAdmin& admin, BlockingCall& call, v1::RestoreRequest& request);

}  // namespace tensoryard
