// The Backup and Restore calls.
#pragma once

#include "resources/durability/store.h"
#include "server/rpc/calls.h"
#include "tensoryard/v1/backups.pb.h"

namespace tensoryard {

absl::Status ServeBackup(Store& store, BlockingCall& call, const v1::BackupRequest& request);

// It reads the later messages into `request` too.
absl::Status ServeRestore(Store& store, BlockingCall& call, v1::RestoreRequest& request);

}  // namespace tensoryard
