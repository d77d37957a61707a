// The Backup and Restore calls. Each keeps a thread of its own, and so simply blocks.
#pragma once

#include "absl/status/status.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/sync_stream.h"
#include "resources/durability/store.h"
#include "server/open_calls.h"
#include "tensoryard/v1/backups.pb.h"

namespace tensoryard {

absl::Status ServeBackup(Store& store, OpenCalls& calls, const Access& access,
                         grpc::ServerContext& context, const v1::BackupRequest& request,
                         grpc::ServerWriter<v1::BackupResponse>& replies);

absl::Status ServeRestore(Store& store, OpenCalls& calls, const Access& access,
                          grpc::ServerContext& context,
                          grpc::ServerReader<v1::RestoreRequest>& requests,
                          v1::RestoreResponse& response);

}  // namespace tensoryard
