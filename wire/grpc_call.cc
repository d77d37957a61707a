#include "wire/grpc_call.h"

#include "tensor/status.h"

namespace tensoryard {

absl::Status FromGrpc(const grpc::Status& status) {
  // These are how gRPC can report a connection that was lost, or a daemon that stopped. A reset
  // stream is RESOURCE_EXHAUSTED from a daemon whose buffers were full, and INTERNAL from a proxy
  // that has lost the daemon or has ended an idle call.
  const grpc::StatusCode code = status.error_code();
  const bool is_reset = (code == grpc::RESOURCE_EXHAUSTED || code == grpc::INTERNAL) &&
                        status.error_message().find("RST_STREAM") != std::string::npos;
  const bool is_lost =
      is_reset || code == grpc::CANCELLED ||
      (code == grpc::UNKNOWN && status.error_message().starts_with("Stream removed"));
  return absl::Status(
      is_lost ? absl::StatusCode::kUnavailable : static_cast<absl::StatusCode>(code),
      status.error_message());
}

GrpcCall::GrpcCall(GrpcChannel& channel, const std::string& method, bool wait_for_ready)
    : channel_(channel) {
  context_.set_wait_for_ready(wait_for_ready);
  // The headers go out with the first request, so starting the call is no operation of its own.
  context_.set_initial_metadata_corked(true);
  if (!channel.authorization.empty()) context_.AddMetadata("authorization", channel.authorization);
  stream_ = channel.stub.PrepareCall(&context_, method, &queue_);
  stream_->StartCall(nullptr);
}

GrpcCall::~GrpcCall() {
  context_.TryCancel();
  Await(absl::InfiniteFuture());
  queue_.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (queue_.Next(&tag, &ok)) continue;
}

absl::Status GrpcCall::AwaitWhileAlive(absl::Time deadline, bool spares_read) {
  const auto wait = [&](absl::Time until) { return Await(until, spares_read); };
  return channel_.AwaitWhileAlive(deadline, wait);
}

bool GrpcCall::Await(absl::Time deadline, bool spares_read) {
  for (; pending_ > (spares_read && reading_ ? 1 : 0); --pending_) {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(deadline)) !=
        grpc::CompletionQueue::GOT_EVENT) {
      return false;
    }
    if (tag == &incoming_) {
      reading_ = false;
      failed_ |= !ok;
    } else {
      succeeded_ = ok;
    }
  }
  return true;
}

void GrpcCall::StartRead() {
  if (reading_ || failed_) return;
  reading_ = true;
  ++pending_;
  stream_->Read(&incoming_, &incoming_);
}

void GrpcCall::StartWrite(const grpc::ByteBuffer& request, bool last) {
  ++pending_;
  stream_->Write(request, last ? grpc::WriteOptions().set_last_message() : grpc::WriteOptions(),
                 this);
}

absl::Status GrpcCall::Exchange(const grpc::ByteBuffer& request, bool last, absl::Time deadline,
                                grpc::ByteBuffer& reply) {
  StartWrite(request, last);
  const absl::StatusOr<bool> replied = Receive(deadline, reply);
  return replied.value_or(true) ? replied.status()
                                : absl::InternalError("the call ended without a reply");
}

absl::StatusOr<bool> GrpcCall::Send(const grpc::ByteBuffer& request, bool last,
                                    absl::Time deadline) {
  StartWrite(request, last);
  TY_RETURN_IF_ERROR(AwaitWhileAlive(deadline, /*spares_read=*/true));
  return succeeded_;
}

absl::StatusOr<bool> GrpcCall::Receive(absl::Time deadline, grpc::ByteBuffer& reply) {
  if (!incoming_.Valid()) StartRead();
  TY_RETURN_IF_ERROR(AwaitWhileAlive(deadline));
  if (!failed_) {
    reply.Swap(&incoming_);
    incoming_.Clear();
    return true;
  }
  if (!std::exchange(is_finishing_, true)) {
    ++pending_;
    stream_->Finish(&ending_, this);
  }
  TY_RETURN_IF_ERROR(AwaitWhileAlive(deadline));
  has_ended_ = true;
  if (ending_.ok()) return false;
  return FromGrpc(ending_);
}

bool GrpcCall::IsOpen() {
  StartRead();  // It stays pending for the next reply, unless the call has ended.
  Await(absl::UnixEpoch());
  return !failed_;
}

}  // namespace tensoryard
