// Blocking implements BlockingCall on gRPC's synchronous API, for Service::AddBlocking.
#pragma once

#include <utility>

#include "grpcpp/support/sync_stream.h"
#include "server/rpc/service.h"
#include "server/rpc/stream.h"
#include "wire/framing.h"

namespace tensoryard {

class Blocking final : public BlockingCall, public OpenCalls::Call {
 public:
  using Stream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  Blocking(const Service::Params& params, AccessPtr access, grpc::ServerContext& context,
           Stream& stream)
      : params_(params), access_(std::move(access)), context_(context), stream_(stream) {}
  ~Blocking() override { params_.calls.Leave(*this); }

  const Access& access() const override { return *access_; }
  absl::Status CheckWanted() const override {
    return context_.IsCancelled() ? Gone() : absl::OkStatus();
  }

  absl::StatusOr<bool> Read(google::protobuf::Message& message, bool is_timed) override {
    grpc::ByteBuffer bytes;
    if (is_timed) NoteSending(0);
    const bool came = stream_.Read(&bytes);
    NoteSent();
    TY_RETURN_IF_ERROR(CheckWanted());
    if (!came) return false;
    message_room_.Resize(0);
    TY_ASSIGN_OR_RETURN(message_room_, ParseWeighed(bytes, ForRequests(params_.budget), message));
    return true;
  }

  absl::Status Write(const google::protobuf::Message& message) override {
    grpc::ByteBuffer bytes;
    EncodeFrame(message, {}, bytes, &params_.budget);
    NoteSending(0);
    const bool went = stream_.Write(bytes);
    NoteSent();
    return went ? absl::OkStatus() : Gone();
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  static absl::Status Gone() { return absl::CancelledError("the client has gone"); }

  void Stop() override {}
  void Drop() override { Cancel(); }
  std::string client_address() const override { return PeerAddress(context_); }

  const Service::Params& params_;
  const AccessPtr access_;
  grpc::ServerContext& context_;
  Stream& stream_;
  Reservation message_room_;
};

}  // namespace tensoryard
