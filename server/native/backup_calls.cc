#include "server/native/backup_calls.h"

#include <utility>

#include "absl/functional/function_ref.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "server/native/request_id.h"
#include "spdlog/spdlog.h"
#include "tensor/text.h"
#include "tensor/wire.h"

namespace tensoryard {
namespace {

absl::Status Gone() { return absl::CancelledError("the client has gone"); }

// Has the call dropped if its client holds a step up for too long.
class TimedCall final : public OpenCalls::Call {
 public:
  TimedCall(OpenCalls& calls, grpc::ServerContext& context) : calls_(calls), context_(context) {}
  ~TimedCall() override { calls_.Leave(*this); }

  absl::Status Enter() { return calls_.Enter(*this); }
  bool Time(absl::FunctionRef<bool()> step) {
    NoteSending(0);
    const bool succeeded = step();
    NoteSent();
    return succeeded;
  }

 private:
  void Stop() override {}
  void Drop() override { context_.TryCancel(); }

  OpenCalls& calls_;
  grpc::ServerContext& context_;
};

class UploadedFile final : public storage::ByteSource {
 public:
  UploadedFile(grpc::ServerContext& context, grpc::ServerReader<v1::RestoreRequest>& requests,
               v1::RestoreRequest first)
      : context_(context), requests_(requests), request_(std::move(first)) {}

 private:
  absl::StatusOr<absl::string_view> NextChunk() override {
    if (!std::exchange(is_first_, false)) request_.clear_data();
    while (request_.data().empty() && !ended_) ended_ = !requests_.Read(&request_);
    if (context_.IsCancelled()) return Gone();
    return ended_ ? "" : absl::string_view(request_.data());
  }

  grpc::ServerContext& context_;
  grpc::ServerReader<v1::RestoreRequest>& requests_;
  v1::RestoreRequest request_;
  bool is_first_ = true;
  bool ended_ = false;
};

void Log(const char* verb, const BackupInfo& info) {
  spdlog::info("{} container {}: {} resources, {}", verb, Quote(info.container),
               info.resource_count, FormatBytes(info.file_bytes));
}

}  // namespace

absl::Status ServeBackup(Store& store, OpenCalls& calls, const Access& access,
                         grpc::ServerContext& context, const v1::BackupRequest& request,
                         grpc::ServerWriter<v1::BackupResponse>& replies) {
  TY_RETURN_IF_ERROR(access.Check(Right::kRead, request.container()));
  TimedCall call(calls, context);
  TY_RETURN_IF_ERROR(call.Enter());
  v1::BackupResponse reply;
  const auto emit = [&](std::string bytes) {
    reply.set_data(std::move(bytes));
    return call.Time([&] { return replies.Write(reply); }) ? absl::OkStatus() : Gone();
  };
  TY_ASSIGN_OR_RETURN(const BackupInfo info, store.Backup(request.container(), emit));
  ToProto(info, *reply.mutable_info());
  TY_RETURN_IF_ERROR(emit(""));
  Log("backed up", info);
  return absl::OkStatus();
}

absl::Status ServeRestore(Store& store, OpenCalls& calls, const Access& access,
                          grpc::ServerContext& context,
                          grpc::ServerReader<v1::RestoreRequest>& requests,
                          v1::RestoreResponse& response) {
  v1::RestoreRequest first;
  TimedCall call(calls, context);
  TY_RETURN_IF_ERROR(call.Enter());
  // Only the first is timed. After it the caller is an administrator, whose file may come slowly.
  if (!call.Time([&] { return requests.Read(&first); }))
    return Invalid("a restore needs the bytes of a backup, got none");
  TY_ASSIGN_OR_RETURN(const RequestId id, FromProto(first.id(), access));
  const std::string container = first.container();
  UploadedFile file(context, requests, std::move(first));
  const auto check_wanted = [&] { return context.IsCancelled() ? Gone() : absl::OkStatus(); };
  TY_ASSIGN_OR_RETURN(const BackupInfo info,
                      store.Restore(access, container, id, file, check_wanted));
  ToProto(info, *response.mutable_info());
  Log("restored", info);
  return absl::OkStatus();
}

}  // namespace tensoryard
